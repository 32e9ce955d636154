//! The configuration file. Its values become the flags' defaults, so variables and flags outrank it.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::{Arg, ArgAction, Args, Command};
use toml::Spanned;
use toml::de::{DeTable, DeValue};
use watchd_net::{BadFile, TextFile};

use crate::client::Connection;

const SECTIONS: [&str; 4] = ["coordinator", "node", "dev", "client"];

/// Each flag's values, by its long name.
type Settings = BTreeMap<String, Vec<String>>;

/// It is needed before the arguments can be parsed, since it may hold what they require.
pub fn path(arguments: &[OsString]) -> Option<PathBuf> {
    let mut flags = arguments.iter().take_while(|argument| *argument != "--");
    while let Some(flag) = flags.next() {
        if flag == "--config" {
            return flags.next().map(PathBuf::from);
        } else if let Some(path) = flag.to_str().and_then(|flag| flag.strip_prefix("--config=")) {
            return Some(path.into());
        }
    }
    std::env::var_os("WATCHD_CONFIG").filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// The whole file is checked, whichever command is run.
pub fn apply(command: Command, path: &Path) -> Result<Command, BadFile> {
    let file = TextFile::read(path)?;
    let syntax = |error: toml::de::Error| {
        file.problem_at(error.span().unwrap_or_default().start, error.message())
    };
    let document = DeTable::parse(&file.text).map_err(syntax)?.into_inner();
    let reader = Reader { file: &file, flags: flags_by_section(&command) };
    let mut shared = Settings::new();
    let mut sections = BTreeMap::<&str, Settings>::new();
    for (key, value) in &document {
        let DeValue::Table(table) = value.get_ref() else {
            shared.extend([reader.setting(&SECTIONS, key, value)?]);
            continue;
        };
        let Some(section) = SECTIONS.into_iter().find(|section| section == key.get_ref()) else {
            let known = SECTIONS.map(|section| format!("[{section}]")).join(", ");
            let problem = format!("there is no section [{}]: there are {known}", key.get_ref());
            return Err(file.problem_at(key.span().start, problem));
        };
        let settings = table.iter().map(|(key, value)| reader.setting(&[section], key, value));
        sections.insert(section, settings.collect::<Result<_, _>>()?);
    }
    Ok(command.mut_subcommands(|command| {
        let section = match command.get_name() {
            "coordinator" => "coordinator",
            "node" | "doctor" | "token" => "node",
            "dev" => "dev",
            _ => "client",
        };
        let mut settings = shared.clone();
        settings.retain(|name, _| reader.flag(&[section], name).is_some());
        settings.extend(sections.get(section).cloned().unwrap_or_default());
        with_defaults(command, &settings)
    }))
}

fn flags_by_section(command: &Command) -> BTreeMap<&'static str, Command> {
    let client = Connection::augment_args(Command::new("client"));
    SECTIONS.map(|name| (name, command.find_subcommand(name).unwrap_or(&client).clone())).into()
}

fn with_defaults(command: Command, settings: &Settings) -> Command {
    let with_default = |flag: Arg| match flag.get_long().and_then(|name| settings.get(name)) {
        // Hidden, because --help would otherwise show a password.
        Some(values) => flag.default_values(values).hide_default_value(true).required(false),
        None => flag,
    };
    command.mut_args(with_default).mut_subcommands(|inner| with_defaults(inner, settings))
}

struct Reader<'a> {
    file: &'a TextFile,
    flags: BTreeMap<&'static str, Command>,
}

impl Reader<'_> {
    fn flags_of(&self, sections: &[&str]) -> impl Iterator<Item = &Arg> {
        let wanted = self.flags.iter().filter(|(section, _)| sections.contains(section));
        wanted.flat_map(|(_, command)| command.get_arguments())
    }

    fn flag(&self, sections: &[&str], name: &str) -> Option<&Arg> {
        self.flags_of(sections).find(|flag| flag.get_long() == Some(name))
    }

    fn setting(
        &self,
        sections: &[&str],
        key: &Spanned<impl AsRef<str>>,
        value: &Spanned<DeValue<'_>>,
    ) -> Result<(String, Vec<String>), BadFile> {
        let name = key.get_ref().as_ref();
        let problem = |problem: String| self.file.problem_at(key.span().start, problem);
        let flag =
            self.flag(sections, name).ok_or_else(|| problem(self.unknown(sections, name)))?;
        let items = match value.get_ref() {
            DeValue::Array(items) if matches!(flag.get_action(), ArgAction::Append) => &items[..],
            // One value, in which the flag takes commas.
            DeValue::Array(items) if name == "endpoint" => &items[..],
            _ => std::slice::from_ref(value),
        };
        let values = items.iter().map(|item| self.value(flag, item.get_ref()));
        let values: Result<Vec<String>, String> = values.collect();
        let values = values.map_err(|why| problem(format!("`{name}`: {why}")))?;
        Ok((name.to_owned(), if name == "endpoint" { vec![values.join(",")] } else { values }))
    }

    fn value(&self, flag: &Arg, value: &DeValue<'_>) -> Result<String, String> {
        let mut text = match value {
            DeValue::String(text) => text.to_string(),
            DeValue::Integer(number) => number.to_string(),
            DeValue::Float(number) => number.to_string(),
            DeValue::Boolean(switch) => switch.to_string(),
            _ => return Err("expected one string, number or boolean".into()),
        };
        let beside_file = |path: &str| {
            let directory = self.file.path.parent().unwrap_or(Path::new(""));
            directory.join(path).to_string_lossy().into_owned()
        };
        if let Some([kind]) = flag.get_value_names()
            && (kind == "FILE" || kind == "DIR")
        {
            text = beside_file(&text);
        } else if let Some(path) = text.strip_prefix("file:") {
            text = format!("file:{}", beside_file(path));
        }
        let alone = Arg::new("value").value_parser(flag.get_value_parser().clone());
        let parsed = Command::new("").arg(alone).try_get_matches_from(["", "--", &text]);
        parsed.map(|_| text).map_err(|error| {
            let choices = flag.get_possible_values();
            let choices: Vec<_> = choices.iter().map(|choice| choice.get_name()).collect();
            match std::error::Error::source(&error) {
                _ if !flag.get_action().takes_values() => "expected true or false".into(),
                _ if !choices.is_empty() => format!("expected one of {}", choices.join(", ")),
                Some(cause) => cause.to_string(),
                None => "it needs a value".into(),
            }
        })
    }

    fn unknown(&self, sections: &[&str], name: &str) -> String {
        if let Some(home) = SECTIONS.iter().find(|section| self.flag(&[section], name).is_some()) {
            return format!("`{name}` is not for [{}]: move it to [{home}]", sections[0]);
        }
        let known: BTreeSet<&str> = self.flags_of(sections).filter_map(Arg::get_long).collect();
        let likeness = |other: &str| strsim::jaro(&name.to_lowercase(), other);
        match known.into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
            Some(near) if likeness(near) > 0.8 => {
                format!("there is no `{name}`: did you mean `{near}`?")
            }
            _ => format!(
                "there is no `{name}`: keys are the flags of coordinator, node and dev, and those by which clients connect"
            ),
        }
    }
}
