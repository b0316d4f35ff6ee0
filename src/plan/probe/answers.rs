//! What the controller has heard, and what a pass must ask before it can decide.
//!
//! Answers are kept in memory alone. Losing them costs time and nothing else: a gate is asked anew
//! before every turn, and a check begins its quiet time again.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::{Question, Reply};
use crate::api::span::Span;

/// How often a question is repeated while something waits for its answer to change.
const POLL: Span = Span::seconds(2);
/// With a longer gap between two quiet answers, it is not known that all was quiet in between.
const LONGEST_GAP: Span = Span::seconds(60);
const ANSWER_LIFE: Span = Span::seconds(10 * 60);
/// Of each of a pass's two lists, so that a large pool does not flood the server.
const MOST_QUESTIONS: usize = 256;

#[derive(Clone, Debug, Default)]
pub struct Answers(BTreeMap<Question, Answer>);

#[derive(Clone, Debug, PartialEq)]
pub struct Answer {
    pub reply: Reply,
    /// When it was asked.
    pub at: Timestamp,
    /// When the first of an unbroken run of quiet answers was asked.
    pub quiet_since: Option<Timestamp>,
    is_of_this_pass: bool,
}

/// Reads answers for one decision, and notes each question whose answer was missing or too old.
pub struct Asking<'a> {
    answers: &'a Answers,
    now: Timestamp,
    /// What a turn waits for, in the order of the nodes.
    urgent: Vec<Question>,
    /// With when each was last asked, so that they take turns.
    polls: BTreeSet<(Option<Timestamp>, Question)>,
    wake_at: Option<Timestamp>,
}

impl Answers {
    pub fn get(&self, question: &Question) -> Option<&Answer> {
        self.0.get(question)
    }

    pub fn begin_pass(&mut self, now: Timestamp) {
        self.0.retain(|_, answer| {
            answer.is_of_this_pass = false;
            ANSWER_LIFE.after(answer.at) > now
        });
    }

    pub fn record(&mut self, question: Question, reply: Reply, at: Timestamp) {
        let last = self.get(&question);
        let unbroken = last.filter(|last| LONGEST_GAP.after(last.at) >= at);
        let run_began = unbroken.and_then(|last| last.quiet_since).unwrap_or(at);

        let answer = Answer {
            quiet_since: (reply == Reply::Quiet).then_some(run_began),
            is_of_this_pass: true,
            reply,
            at,
        };
        self.0.insert(question, answer);
    }
}

impl<'a> Asking<'a> {
    pub fn new(answers: &'a Answers, now: Timestamp) -> Self {
        Self {
            answers,
            now,
            urgent: Vec::new(),
            polls: BTreeSet::new(),
            wake_at: None,
        }
    }

    /// The last reply, unless that was quiet. It stands, and is asked again now and then.
    pub fn standing_objection(&mut self, question: Question) -> Option<&'a Reply> {
        let answer = self.answers.get(&question);
        let answer = answer.filter(|answer| answer.reply != Reply::Quiet)?;

        self.poll(question, answer);
        Some(&answer.reply)
    }

    /// For a gate, whose quiet counts only in the pass that heard it.
    pub fn is_quiet_now(&mut self, question: Question) -> bool {
        if let Some(answer) = self.answers.get(&question)
            && answer.is_of_this_pass
        {
            return answer.reply == Reply::Quiet;
        }

        if self.urgent.len() < MOST_QUESTIONS && !self.urgent.contains(&question) {
            self.urgent.push(question);
        }
        false
    }

    /// The latest answer, unless it is from before `start`.
    pub fn since(&mut self, question: &Question, start: Timestamp) -> Option<&'a Answer> {
        let answer = self.answers.get(question);
        let answer = answer.filter(|answer| answer.at >= start);

        if answer.is_none() {
            self.ask_at(question.clone(), self.now);
        }
        answer
    }

    /// As [`Self::since`], for a question that needs one answer. Only silence is asked again.
    pub fn once_since(&mut self, question: Question, start: Timestamp) -> Option<&'a Reply> {
        let answer = self.since(&question, start)?;

        if answer.reply.silence().is_some() {
            self.poll(question, answer);
        }
        Some(&answer.reply)
    }

    /// For an answer that does not settle the matter.
    pub fn poll(&mut self, question: Question, last: &Answer) {
        self.ask_at(question, POLL.after(last.at));
    }

    pub fn ask_at(&mut self, question: Question, due: Timestamp) {
        if due > self.now {
            return self.wake_by(due);
        }

        let last = self.answers.get(&question).map(|answer| answer.at);
        self.polls.insert((last, question));
    }

    pub fn wake_by(&mut self, time: Timestamp) {
        self.wake_at = self.wake_at.into_iter().chain([time]).min();
    }

    /// What to ask now, and when to decide again if that cannot be done in this pass.
    pub fn finish(self) -> (Vec<Question>, Option<Timestamp>) {
        let polls = self.polls.into_iter().map(|(_, question)| question);

        // A slow server may not get to the end of the list.
        let mut listed = BTreeSet::new();
        let mut questions = self.urgent;
        questions.extend(polls.take(MOST_QUESTIONS));
        questions.retain(|question| listed.insert(question.clone()));

        if questions.is_empty() {
            return (Vec::new(), self.wake_at);
        }
        (questions, Some(self.now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn question(number: usize) -> Question {
        Question::CronJob(number.to_string())
    }

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    #[test]
    fn a_quiet_run_is_broken_by_silence_and_by_a_long_gap() {
        let mut answers = Answers::default();
        let mut hear = |reply, second| {
            answers.record(question(0), reply, at(second));
            answers.get(&question(0)).unwrap().quiet_since
        };

        assert_eq!(hear(Reply::Quiet, 0), Some(at(0)));
        assert_eq!(hear(Reply::Quiet, 60), Some(at(0)));
        assert_eq!(hear(Reply::Unavailable("down".into()), 62), None);
        assert_eq!(hear(Reply::Quiet, 64), Some(at(64)));
        assert_eq!(hear(Reply::Quiet, 125), Some(at(125)));
    }

    #[test]
    fn what_a_turn_waits_for_comes_first_and_then_what_was_asked_longest_ago() {
        let mut answers = Answers::default();
        answers.record(question(1), Reply::Quiet, at(2));
        answers.record(question(2), Reply::Quiet, at(1));

        let mut asking = Asking::new(&answers, at(9));
        (1..=3).for_each(|number| asking.ask_at(question(number), at(0)));
        asking.is_quiet_now(question(4));

        assert_eq!(asking.finish().0, [4, 3, 2, 1].map(question));
    }

    #[test]
    fn more_polls_than_a_pass_can_ask_take_turns() {
        let mut answers = Answers::default();
        let mut asked = BTreeSet::new();

        for pass in 0..2 {
            let mut asking = Asking::new(&answers, at(pass));
            (0..2 * MOST_QUESTIONS).for_each(|number| asking.ask_at(question(number), at(0)));

            let (questions, _) = asking.finish();
            assert_eq!(questions.len(), MOST_QUESTIONS);
            for question in questions {
                answers.record(question.clone(), Reply::Quiet, at(pass));
                asked.insert(question);
            }
        }

        assert_eq!(asked.len(), 2 * MOST_QUESTIONS);
    }
}
