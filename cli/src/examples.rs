//! The examples at the end of each `--help`.

use clap::Command;

const EXAMPLES: &str = include_str!("examples.txt");

/// Those that start with these words.
fn examples_of(words: &str) -> impl Iterator<Item = &'static str> {
    EXAMPLES.lines().filter(move |line| format!("{line} ").starts_with(&format!("{words} ")))
}

pub fn add_to_help(watchd: Command) -> Command {
    add_below("watchd", watchd)
}

fn add_below(words: &str, parent: Command) -> Command {
    parent.mut_subcommands(|command| {
        let words = format!("{words} {}", command.get_name());
        let lines: String = examples_of(&words).map(|line| format!("\n  {line}")).collect();
        let heading = command.get_styles().get_header();
        let help = format!("{heading}Examples:{heading:#}{lines}");
        add_below(&words, command.after_help(help))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_an_example_and_every_example_parses() {
        let watchd = crate::command_line();
        let mut commands = Vec::from_iter(watchd.get_subcommands());
        while let Some(command) = commands.pop() {
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            assert!(help.contains("\n  watchd "), "{} has no example", command.get_name());
            commands.extend(command.get_subcommands());
        }
        for example in EXAMPLES.lines() {
            let words = shlex::split(example).unwrap().into_iter().take_while(|word| word != ">");
            if let Err(error) = watchd.clone().try_get_matches_from(words) {
                panic!("{example}: {error}");
            }
        }
    }
}
