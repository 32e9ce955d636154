//! What each fuzz target checks. A `check` takes any bytes, and panics if the parser is wrong.
//!
//! `make fuzz` runs the checks under libFuzzer. The test below runs them on `seeds/`, which has the
//! inputs that a fuzzer starts from and those that once failed.

pub mod connection_string;
pub mod copy_text;
pub mod cursor;
pub mod frames;
pub mod keys;
pub mod pgoutput;

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    macro_rules! seeds_pass {
        ($($target:ident),*) => {$(
            #[test]
            fn $target() {
                check_seeds(stringify!($target), crate::$target::check);
            }
        )*};
    }

    seeds_pass!(connection_string, copy_text, cursor, frames, keys, pgoutput);

    fn check_seeds(target: &str, check: fn(&[u8])) {
        let seeds = Path::new(env!("CARGO_MANIFEST_DIR")).join("seeds").join(target);
        for entry in fs::read_dir(seeds).unwrap() {
            let path = entry.unwrap().path();
            println!("{}", path.display());
            check(&fs::read(path).unwrap());
        }
    }
}
