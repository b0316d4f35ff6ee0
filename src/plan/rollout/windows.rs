//! Maintenance windows, by the wall clock of their time zone.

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
    let mut spans = Vec::new();
    for (index, window) in windows.iter().enumerate() {
        spans
            .extend(around(window, now).with_context(|| format!("spec.rollout.windows[{index}]"))?);
    }
    let open = spans
        .iter()
        .filter(|(start, end)| (*start..*end).contains(&now))
        .map(|(_, end)| *end)
        .max();
    let next = spans
        .iter()
        .filter(|(start, end)| *start > now && end > start)
        .map(|(start, _)| *start)
        .min();
    Ok(open
        .map(Opening::Until)
        .or(next.map(Opening::ClosedUntil))
        .unwrap_or(Opening::Always))
}

/// The window's starts and ends from yesterday on. Two weeks, since daylight saving can swallow one whole.
fn around(window: &Window, now: Timestamp) -> Result<Vec<(Timestamp, Timestamp)>> {
    let name = window.time_zone.as_deref().unwrap_or("UTC");
    let zone = TimeZone::get(name).ok().with_context(|| {
        format!("timeZone: {name:?} is unknown; use a name such as Europe/Berlin")
    })?;
    let time = |field: &str, text: &str| match text {
        "24:00" if field == "end" => Ok(Time::midnight()),
        _ => Time::strptime("%H:%M", text)
            .ok()
            .with_context(|| format!("{field}: {text:?} is not a time; write it like \"01:30\"")),
    };
    let (start, end) = (time("start", &window.start)?, time("end", &window.end)?);
    let days = window
        .days
        .iter()
        .map(|day| weekday(day))
        .collect::<Result<Vec<i8>>>()?;
    // A time that the clocks skip counts as the moment they do; one that they repeat, as its first.
    let at = |date: Date, time: Time| -> Result<Timestamp> {
        let (wall, later) = (
            date.to_datetime(time),
            zone.to_timestamp(date.to_datetime(time))?,
        );
        let skipped = zone
            .preceding(later + 1.second())
            .next()
            .filter(|_| zone.to_datetime(later) != wall);
        Ok(skipped.map_or(later, |transition| transition.timestamp()))
    };
    let dates = zone
        .to_datetime(now)
        .date()
        .yesterday()?
        .series(1.day())
        .take(16);
    dates
        .filter(|date| days.is_empty() || days.contains(&date.weekday().to_monday_zero_offset()))
        .map(|date| {
            Ok((
                at(date, start)?,
                at(if end <= start { date.tomorrow()? } else { date }, end)?,
            ))
        })
        .collect()
}

fn weekday(name: &str) -> Result<i8> {
    let lower = name.to_lowercase();
    match (0..)
        .zip(DAYS)
        .find(|(_, day)| lower.len() >= 3 && day.starts_with(&lower))
    {
        Some((offset, _)) => Ok(offset),
        None => bail!("days: {name:?} is not a day; use Mon, Tue, Wed, Thu, Fri, Sat or Sun"),
    }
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

    #[test]
    fn a_window_runs_across_midnight_and_changes_of_the_clocks() {
        let (until, closed) = (
            |time: &str| Opening::Until(time.parse().unwrap()),
            |time: &str| Opening::ClosedUntil(time.parse().unwrap()),
        );
        for (day, start, end, now, expected) in [
            (
                "Sat",
                "23:00",
                "02:00",
                "2026-01-04T00:30+01",
                until("2026-01-04T02:00+01"),
            ),
            (
                "Sat",
                "23:00",
                "02:00",
                "2026-01-04T02:00+01",
                closed("2026-01-10T23:00+01"),
            ),
            (
                "Sun",
                "01:00",
                "05:00",
                "2026-03-29T01:30+01",
                until("2026-03-29T05:00+02"),
            ),
            (
                "Sun",
                "02:30",
                "04:00",
                "2026-03-29T01:00+01",
                closed("2026-03-29T03:00+02"),
            ),
            (
                "Sun",
                "02:10",
                "02:50",
                "2026-03-29T01:00+01",
                closed("2026-04-05T02:10+02"),
            ),
            (
                "Sun",
                "01:00",
                "04:00",
                "2026-10-25T02:30+01",
                until("2026-10-25T04:00+01"),
            ),
            (
                "sunday",
                "00:00",
                "24:00",
                "2026-10-25T23:59+01",
                until("2026-10-26T00:00+01"),
            ),
        ] {
            assert_eq!(
                at(day, start, end, now).unwrap(),
                expected,
                "{day} {start} at {now}"
            );
        }
    }

    #[test]
    fn a_mistake_is_named() {
        let error = format!(
            "{:#}",
            at("Sat", "25:00", "02:00", "2026-01-01T00:00Z").unwrap_err()
        );
        assert!(
            error.starts_with("spec.rollout.windows[0]: start: \"25:00\""),
            "{error}"
        );
    }
}
