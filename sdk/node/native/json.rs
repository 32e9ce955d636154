//! JSON whose numbers survive `JSON.parse`.

/// The digits that count, and the power of ten of the first.
fn significand(number: &str) -> Option<(String, i64)> {
    let (mantissa, exponent) = number.split_once(['e', 'E']).unwrap_or((number, "0"));
    let mantissa = mantissa.trim_start_matches('-');
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let all = [whole, fraction].concat();
    let digits = all.trim_start_matches('0');
    if digits.is_empty() {
        return Some(Default::default());
    }
    let power =
        exponent.parse::<i64>().ok()?.checked_add(digits.len() as i64 - fraction.len() as i64)?;
    Some((digits.trim_end_matches('0').to_owned(), power))
}

fn is_exact(number: &str) -> bool {
    let parsed = number.parse::<f64>().ok().filter(|it| it.is_finite());
    // A larger integer stands for its neighbours too, even if it prints as it was written.
    let is_safe = |it: &f64| it.abs() < 2f64.powi(53) || number.contains(['e', 'E']);
    parsed.filter(is_safe).is_some_and(|it| significand(&format!("{it:e}")) == significand(number))
}

/// Puts each number that would lose a digit in quotes.
pub fn quote_long_numbers(mut json: &str) -> String {
    let mut quoted = String::with_capacity(json.len());
    while let Some(start) = json.find(|it: char| it == '"' || it == '-' || it.is_ascii_digit()) {
        quoted.push_str(&json[..start]);
        let (token, rest) = json[start..].split_at(token_length(&json[start..]));
        let quote = if token.starts_with('"') || is_exact(token) { "" } else { "\"" };
        quoted.extend([quote, token, quote]);
        json = rest;
    }
    quoted + json
}

/// Of the string or the number that `json` starts with.
fn token_length(json: &str) -> usize {
    let mut is_escaped = false;
    let ends_string = |byte| {
        let was_escaped = is_escaped;
        is_escaped = !was_escaped && byte == b'\\';
        !was_escaped && byte == b'"'
    };
    let length = match json.strip_prefix('"') {
        Some(text) => text.bytes().position(ends_string).map(|length| length + 2),
        None => json.find(|it: char| !it.is_ascii_digit() && !"+-.eE".contains(it)),
    };
    length.unwrap_or(json.len())
}
