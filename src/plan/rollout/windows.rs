//! Maintenance windows, by the wall clock of their time zone.
//!
//! The rollout asks here whether a node may start its turn now, and when that next changes.

use std::ops::Range;

use anyhow::{Context, Result, bail};
use jiff::civil::{Date, Time};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};

use crate::api::rollout::Window;

const DAYS: [&str; 7] = [
    "monday",
    "tuesday",
    "wednesday",
    "thursday",
    "friday",
    "saturday",
    "sunday",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Opening {
    Always,
    Until(Timestamp),
    ClosedUntil(Timestamp),
}

pub fn opening(windows: &[Window], now: Timestamp) -> Result<Opening> {
    let mut periods = Vec::new();
    for (index, window) in windows.iter().enumerate() {
        let place = || format!("spec.rollout.windows[{index}]");
        periods.extend(periods_around(window, now).with_context(place)?);
    }

    let current = periods.iter().filter(|period| period.contains(&now));
    if let Some(closes) = current.map(|period| period.end).max() {
        return Ok(Opening::Until(closes));
    }

    let coming = periods
        .iter()
        .filter(|period| period.start > now && !period.is_empty());
    match coming.map(|period| period.start).min() {
        Some(opens) => Ok(Opening::ClosedUntil(opens)),
        None => Ok(Opening::Always),
    }
}

/// The window's starts and ends from yesterday on. Two weeks, since daylight saving can swallow one
/// whole.
fn periods_around(window: &Window, now: Timestamp) -> Result<Vec<Range<Timestamp>>> {
    let zone = time_zone(window.time_zone.as_deref().unwrap_or("UTC"))?;
    let start = time_of_day("start", &window.start)?;
    let end = time_of_day("end", &window.end)?;
    let days: Vec<i8> = window
        .days
        .iter()
        .map(|day| weekday(day))
        .collect::<Result<_>>()?;

    let yesterday = zone.to_datetime(now).date().yesterday()?;
    let mut periods = Vec::new();
    for date in yesterday.series(1.day()).take(16) {
        let day = date.weekday().to_monday_zero_offset();
        if !days.is_empty() && !days.contains(&day) {
            continue;
        }

        let opens = moment(&zone, date, start)?;
        let end_date = if end <= start { date.tomorrow()? } else { date };
        let closes = moment(&zone, end_date, end)?;
        periods.push(opens..closes);
    }

    Ok(periods)
}

/// A time that the clocks skip counts as the moment they do; one that they repeat, as its first.
fn moment(zone: &TimeZone, date: Date, time: Time) -> Result<Timestamp> {
    let wall_clock = date.to_datetime(time);
    let moment = zone.to_timestamp(wall_clock)?;

    let is_skipped = zone.to_datetime(moment) != wall_clock;
    if is_skipped && let Some(transition) = zone.preceding(moment + 1.second()).next() {
        return Ok(transition.timestamp());
    }
    Ok(moment)
}

fn time_zone(name: &str) -> Result<TimeZone> {
    match TimeZone::get(name) {
        Ok(zone) => Ok(zone),
        Err(_) => bail!("timeZone: {name:?} is unknown; use a name such as Europe/Berlin"),
    }
}

fn time_of_day(field: &str, text: &str) -> Result<Time> {
    if field == "end" && text == "24:00" {
        return Ok(Time::midnight());
    }

    match Time::strptime("%H:%M", text) {
        Ok(time) => Ok(time),
        Err(_) => bail!("{field}: {text:?} is not a time; write it like \"01:30\""),
    }
}

/// Counted from Monday. Three letters or more of a day's name are enough.
fn weekday(name: &str) -> Result<i8> {
    let lower = name.to_lowercase();
    for (offset, day) in (0..).zip(DAYS) {
        if lower.len() >= 3 && day.starts_with(&lower) {
            return Ok(offset);
        }
    }

    bail!("days: {name:?} is not a day; use Mon, Tue, Wed, Thu, Fri, Sat or Sun")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(day: &str, start: &str, end: &str, now: &str) -> Result<Opening> {
        let window = Window {
            days: vec![day.into()],
            start: start.into(),
            end: end.into(),
            time_zone: Some("Europe/Berlin".into()),
        };
        opening(&[window], now.parse().unwrap())
    }

    fn until(time: &str) -> Opening {
        Opening::Until(time.parse().unwrap())
    }

    fn closed(time: &str) -> Opening {
        Opening::ClosedUntil(time.parse().unwrap())
    }

    #[test]
    fn a_window_runs_across_midnight() {
        let night = |now| at("Sat", "23:00", "02:00", now).unwrap();

        assert_eq!(night("2026-01-04T00:30+01"), until("2026-01-04T02:00+01"));
        assert_eq!(night("2026-01-04T02:00+01"), closed("2026-01-10T23:00+01"));
    }

    #[test]
    fn a_window_follows_the_clocks_when_they_skip_an_hour() {
        let spanning = at("Sun", "01:00", "05:00", "2026-03-29T01:30+01");
        assert_eq!(spanning.unwrap(), until("2026-03-29T05:00+02"));

        let starting_within = at("Sun", "02:30", "04:00", "2026-03-29T01:00+01");
        assert_eq!(starting_within.unwrap(), closed("2026-03-29T03:00+02"));

        let wholly_within = at("Sun", "02:10", "02:50", "2026-03-29T01:00+01");
        assert_eq!(wholly_within.unwrap(), closed("2026-04-05T02:10+02"));
    }

    #[test]
    fn a_window_follows_the_clocks_when_they_repeat_an_hour() {
        let spanning = at("Sun", "01:00", "04:00", "2026-10-25T02:30+01");
        assert_eq!(spanning.unwrap(), until("2026-10-25T04:00+01"));

        let whole_day = at("sunday", "00:00", "24:00", "2026-10-25T23:59+01");
        assert_eq!(whole_day.unwrap(), until("2026-10-26T00:00+01"));
    }

    #[test]
    fn a_mistake_is_named() {
        let error = at("Sat", "25:00", "02:00", "2026-01-01T00:00Z").unwrap_err();
        let error = format!("{error:#}");

        assert!(
            error.starts_with("spec.rollout.windows[0]: start: \"25:00\""),
            "{error}"
        );
    }
}
