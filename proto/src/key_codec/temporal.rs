//! Dates and times as PostgreSQL counts them: days or microseconds from 2000-01-01, with the ends
//! of `i64` for the infinities.

use std::ops::{Range, RangeInclusive};

use chrono::{Datelike, NaiveDate};

const MICROS_PER_SECOND: i64 = 1_000_000;
const MICROS_PER_DAY: i64 = 86_400 * MICROS_PER_SECOND;

/// 4714-11-24 BC through 5874897-12-31.
pub(super) const DATES: Range<i64> = -2_451_545..2_145_031_949;
/// 4714-11-24 BC through 294276-12-31.
pub(super) const TIMESTAMPS: Range<i64> = -211_813_488_000_000_000..9_223_371_331_200_000_000;
pub(super) const TIMES: RangeInclusive<i64> = 0..=MICROS_PER_DAY;
const OFFSET_HOURS_MAX: i64 = 15;

/// The calendar repeats every 400 years, which lets chrono work on years beyond its own range.
const YEARS_PER_CYCLE: i64 = 400;
const DAYS_PER_CYCLE: i64 = 146_097;
const EPOCH_YEAR: i64 = 2000;
const EPOCH_DAYS_FROM_CE: i64 = 730_120;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Temporal {
    Date,
    Time,
    Timestamp,
    Timestamptz,
}

impl Temporal {
    pub fn parse(self, text: &str) -> Option<i64> {
        let is = |word: &str| text.eq_ignore_ascii_case(word);
        let (dated, before_christ) = text.strip_suffix(" BC").map_or((text, false), |t| (t, true));
        match self {
            Self::Time => parse_time(text),
            _ if is("infinity") || is("+infinity") => Some(i64::MAX),
            _ if is("-infinity") => Some(i64::MIN),
            Self::Date => parse_date(dated, before_christ).filter(|days| DATES.contains(days)),
            Self::Timestamp | Self::Timestamptz => self.parse_timestamp(dated, before_christ),
        }
    }

    /// With no offset, a `timestamptz` is in UTC.
    fn parse_timestamp(self, text: &str, before_christ: bool) -> Option<i64> {
        let (date, time) = text.split_once([' ', 'T', 't']).unwrap_or((text, "00:00"));
        let (time, offset) = match time.find(['+', '-', 'Z', 'z']) {
            Some(zone) if self == Self::Timestamptz => {
                (time[..zone].trim_end_matches(' '), parse_offset(&time[zone..])?)
            }
            _ => (time, 0),
        };
        let midnight = parse_date(date, before_christ)?.checked_mul(MICROS_PER_DAY)?;
        let micros = midnight.checked_add(parse_time(time)? - offset)?;
        TIMESTAMPS.contains(&micros).then_some(micros)
    }

    /// PostgreSQL's text for `value`, if it is in range.
    pub fn format(self, value: i64) -> Option<String> {
        match (self, value) {
            (Self::Time, _) => TIMES.contains(&value).then(|| format_time(value)),
            (_, i64::MAX) => Some("infinity".to_owned()),
            (_, i64::MIN) => Some("-infinity".to_owned()),
            (Self::Date, _) if DATES.contains(&value) => format_date(value, ""),
            (Self::Timestamp | Self::Timestamptz, _) if TIMESTAMPS.contains(&value) => {
                let zone = if self == Self::Timestamptz { "+00" } else { "" };
                let time = format!(" {}{zone}", format_time(value.rem_euclid(MICROS_PER_DAY)));
                format_date(value.div_euclid(MICROS_PER_DAY), &time)
            }
            _ => None,
        }
    }
}

fn number(digits: &str, lengths: RangeInclusive<usize>) -> Option<i64> {
    let plain = lengths.contains(&digits.len()) && digits.bytes().all(|b| b.is_ascii_digit());
    plain.then(|| digits.parse().ok())?
}

fn parse_date(text: &str, before_christ: bool) -> Option<i64> {
    let (year, rest) = text.split_once('-')?;
    let (month, day) = rest.split_once('-')?;
    let year = number(year, 4..=7).filter(|year| *year > 0)?;
    let years = if before_christ { 1 - year } else { year } - EPOCH_YEAR;
    let in_first_cycle = NaiveDate::from_ymd_opt(
        (EPOCH_YEAR + years.rem_euclid(YEARS_PER_CYCLE)) as i32,
        number(month, 1..=2)? as u32,
        number(day, 1..=2)? as u32,
    )?;
    let days = i64::from(in_first_cycle.num_days_from_ce()) - EPOCH_DAYS_FROM_CE;
    Some(years.div_euclid(YEARS_PER_CYCLE) * DAYS_PER_CYCLE + days)
}

/// `time` goes between the day and the era.
fn format_date(days: i64, time: &str) -> Option<String> {
    let in_first_cycle = EPOCH_DAYS_FROM_CE + days.rem_euclid(DAYS_PER_CYCLE);
    let date = NaiveDate::from_num_days_from_ce_opt(in_first_cycle as i32)?;
    let year = i64::from(date.year()) + days.div_euclid(DAYS_PER_CYCLE) * YEARS_PER_CYCLE;
    let (year, era) = if year > 0 { (year, "") } else { (1 - year, " BC") };
    Some(format!("{year:04}-{:02}-{:02}{time}{era}", date.month(), date.day()))
}

fn parse_time(text: &str) -> Option<i64> {
    let (hours, rest) = text.split_once(':')?;
    let (minutes, seconds) = rest.split_once(':').unwrap_or((rest, "00"));
    let (seconds, fraction) = seconds.split_once('.').unwrap_or((seconds, "0"));
    // Digits past the microsecond would have to be rounded, which could name another row.
    let (fraction, excess) = fraction.split_at_checked(fraction.len().min(6))?;
    let micros = clock_micros(hours, minutes, seconds)?
        + number(fraction, 1..=6)? * 10_i64.pow(6 - fraction.len() as u32);
    (TIMES.contains(&micros) && excess.bytes().all(|digit| digit == b'0')).then_some(micros)
}

fn format_time(micros: i64) -> String {
    let fraction = micros % MICROS_PER_SECOND;
    let seconds = micros / MICROS_PER_SECOND;
    let (hours, minutes, seconds) = (seconds / 3600, seconds / 60 % 60, seconds % 60);
    let text = format!("{hours:02}:{minutes:02}:{seconds:02}.{fraction:06}");
    text.trim_end_matches('0').trim_end_matches('.').to_owned()
}

/// Microseconds east of UTC, from `Z`, `+HH`, `+HHMM`, `+HH:MM` or `+HH:MM:SS`.
fn parse_offset(text: &str) -> Option<i64> {
    let (sign, clock) = match text.split_at_checked(1)? {
        ("Z" | "z", "") => return Some(0),
        ("+", clock) => (1, clock),
        ("-", clock) => (-1, clock),
        _ => return None,
    };
    let (hours, rest) = match clock.split_once(':') {
        Some(parts) => parts,
        None if clock.len() == 4 => clock.split_at_checked(2)?,
        None => (clock, "00"),
    };
    let (minutes, seconds) = rest.split_once(':').unwrap_or((rest, "00"));
    number(hours, 1..=2).filter(|hours| *hours <= OFFSET_HOURS_MAX)?;
    Some(sign * clock_micros(hours, minutes, seconds)?)
}

fn clock_micros(hours: &str, minutes: &str, seconds: &str) -> Option<i64> {
    let below_sixty = |digits| number(digits, 2..=2).filter(|count| *count < 60);
    let minutes = number(hours, 1..=2)? * 60 + below_sixty(minutes)?;
    Some((minutes * 60 + below_sixty(seconds)?) * MICROS_PER_SECOND)
}
