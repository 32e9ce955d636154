#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| watchd_fuzz::connection_string::check(input));
