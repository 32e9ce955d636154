//! Decimal numbers of any size.
//!
//! A class byte comes first. A finite number other than zero goes on with its exponent, its
//! digits and a zero byte, all inverted if it is negative.

use std::fmt;
use std::ops::RangeInclusive;

/// PostgreSQL's limits, which also bound the text that a few bytes can expand to.
const DIGITS_BEFORE_POINT_MAX: i64 = 131_072;
const DIGITS_AFTER_POINT_MAX: i64 = 16_383;

const NEGATIVE_INFINITY: u8 = 1;
const NEGATIVE: u8 = 2;
const ZERO: u8 = 3;
const POSITIVE: u8 = 4;
const INFINITY: u8 = 5;
const NAN: u8 = 6;
const CLASSES: RangeInclusive<u8> = NEGATIVE_INFINITY..=NAN;

const SIGN_BIT: u32 = 1 << 31;
const DIGITS_OFFSET: usize = 1 + size_of::<i32>();

/// `0.digits` times ten to the `exponent`. Numbers that SQL treats as equal are equal here.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Numeric {
    class: u8,
    exponent: i32,
    /// With no zero at either end. Empty unless the class is `NEGATIVE` or `POSITIVE`.
    digits: String,
}

impl Numeric {
    pub fn parse(text: &str) -> Option<Self> {
        let negative = text.starts_with('-');
        let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
        if text.eq_ignore_ascii_case("nan") {
            return Some(Self::of_class(NAN));
        }
        if ["inf", "infinity"].iter().any(|word| unsigned.eq_ignore_ascii_case(word)) {
            return Some(Self::of_class(if negative { NEGATIVE_INFINITY } else { INFINITY }));
        }

        let (mantissa, power) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
        let power = i64::from(power.parse::<i32>().ok()?);
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let all_digits = [whole, fraction].concat();
        let significant = all_digits.trim_start_matches('0');
        if significant.is_empty() {
            return (!all_digits.is_empty()).then(|| Self::of_class(ZERO));
        }
        let exponent = significant.len() as i64 - fraction.len() as i64 + power;
        let class = if negative { NEGATIVE } else { POSITIVE };
        Self::finite(class, exponent, significant.trim_end_matches('0').to_owned())
    }

    fn of_class(class: u8) -> Self {
        Self { class, exponent: 0, digits: String::new() }
    }

    fn finite(class: u8, exponent: i64, digits: String) -> Option<Self> {
        let valid = exponent <= DIGITS_BEFORE_POINT_MAX
            && digits.len() as i64 - exponent <= DIGITS_AFTER_POINT_MAX
            && digits.bytes().all(|digit| digit.is_ascii_digit())
            && !(digits.is_empty() || digits.starts_with('0') || digits.ends_with('0'));
        valid.then_some(Self { class, exponent: exponent as i32, digits })
    }

    pub(super) fn write(&self, key: &mut Vec<u8>) {
        key.push(self.class);
        if let Some(mask) = inversion(self.class) {
            let exponent = (self.exponent.cast_unsigned() ^ SIGN_BIT).to_be_bytes();
            let magnitude = exponent.into_iter().chain(self.digits.bytes()).chain([0]);
            key.extend(magnitude.map(|byte| byte ^ mask));
        }
    }

    /// Decodes one number that [`length`] has measured.
    pub(super) fn read(encoded: &[u8]) -> Option<Self> {
        let (&class, magnitude) = encoded.split_first()?;
        let Some(mask) = inversion(class) else {
            return CLASSES.contains(&class).then(|| Self::of_class(class));
        };
        let (exponent, digits) = magnitude.split_last()?.1.split_first_chunk()?;
        let exponent = u32::from_be_bytes(exponent.map(|byte| byte ^ mask)) ^ SIGN_BIT;
        let digits = digits.iter().map(|byte| char::from(byte ^ mask)).collect();
        Self::finite(class, exponent.cast_signed().into(), digits)
    }
}

impl fmt::Display for Numeric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sign = match self.class {
            NEGATIVE_INFINITY => return f.write_str("-Infinity"),
            ZERO => return f.write_str("0"),
            INFINITY => return f.write_str("Infinity"),
            NAN => return f.write_str("NaN"),
            NEGATIVE => "-",
            _ => "",
        };
        let digits = &self.digits;
        let point = self.exponent.unsigned_abs() as usize;
        if self.exponent <= 0 {
            write!(f, "{sign}0.{}{digits}", "0".repeat(point))
        } else if point < digits.len() {
            write!(f, "{sign}{}.{}", &digits[..point], &digits[point..])
        } else {
            write!(f, "{sign}{digits}{}", "0".repeat(point - digits.len()))
        }
    }
}

/// The length of the number at the start of `key`.
pub(super) fn length(key: &[u8]) -> Option<usize> {
    match inversion(*key.first()?) {
        Some(end) => Some(DIGITS_OFFSET + memchr::memchr(end, key.get(DIGITS_OFFSET..)?)? + 1),
        None => Some(1),
    }
}

/// What the bytes after the class are XORed with, for a class that has any.
fn inversion(class: u8) -> Option<u8> {
    match class {
        NEGATIVE => Some(0xff),
        POSITIVE => Some(0),
        _ => None,
    }
}
