//! The input is a cursor's text. No mutation would pass the checksum, so the input also serves as
//! the body of a cursor whose checksum is right.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use watchd_proto::Cursor;
use xxhash_rust::xxh3::xxh3_64;

pub fn check(input: &[u8]) {
    if let Ok(text) = str::from_utf8(input) {
        check_text(text);
    }
    let checksum = (xxh3_64(input) as u32).to_le_bytes();
    let encoded = URL_SAFE_NO_PAD.encode([input, &checksum].concat());
    for format in ["c1", "c2"] {
        check_text(&format!("{format}{encoded}"));
    }
}

fn check_text(text: &str) {
    let Ok(cursor) = text.parse::<Cursor>() else { return };
    let printed = cursor.to_string();
    let is_shell_safe = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    assert!(printed.bytes().all(is_shell_safe), "{printed}");
    let read: Cursor = printed.parse().expect("a printed cursor can be read");
    assert_eq!(read, cursor);
    assert_eq!(read.to_string(), printed);
}
