//! The names that users' scripts and programs rely on, against their listing.

use std::collections::BTreeSet;

use clap::{Arg, Command, CommandFactory};
use serde_json::Value;

use crate::support::{in_repository, shipped};

const LISTING: &str = "compatibility/surface.txt";

fn describe(at: &str, argument: &Arg, lines: &mut BTreeSet<String>) {
    let name = match (argument.get_long(), argument.get_index()) {
        (Some(long), _) => format!("{at} --{long}"),
        (None, index) => format!("{at} #{}", index.unwrap()),
    };
    let takes_values = argument.get_action().takes_values();
    let mut traits = vec![if takes_values { "takes a value" } else { "is a switch" }.to_owned()];
    traits.extend(argument.is_required_set().then(|| "required".into()));
    let repeats = matches!(argument.get_action(), clap::ArgAction::Append);
    traits.extend(repeats.then(|| "repeats".into()));
    traits.extend(argument.get_env().map(|variable| variable.display().to_string()));
    let defaults = argument.get_default_values().iter().filter(|_| takes_values);
    traits.extend(defaults.map(|default| format!("default {}", default.display())));
    lines.insert(format!("{name}: {}", traits.join(", ")));
    let choices = argument.get_possible_values().into_iter().filter(|_| takes_values);
    lines.extend(choices.map(|choice| format!("{name} {}", choice.get_name())));
}

fn flags(at: &str, command: &Command, lines: &mut BTreeSet<String>) {
    lines.insert(at.to_owned());
    let is_own = |argument: &&Arg| !["help", "version"].contains(&argument.get_id().as_str());
    command.get_arguments().filter(is_own).for_each(|argument| describe(at, argument, lines));
    for inner in command.get_subcommands().filter(|inner| inner.get_name() != "help") {
        flags(&format!("{at} {}", inner.get_name()), inner, lines);
    }
}

/// The HTTP tests hold the description to what is served, and the monitoring tests the probes.
fn routes(lines: &mut BTreeSet<String>) {
    let description = shipped("gateway/src/http/openapi.yaml");
    let mut route = "";
    for line in description.lines().take_while(|line| *line != "components:") {
        let item = line.trim_start().strip_prefix("- ").unwrap_or_default();
        let shared = item.strip_prefix(r##"$ref: "#/components/parameters/"##);
        if let Some(name) = item.strip_prefix("name: ").or(shared) {
            lines.insert(format!("GET {route} {}", name.trim_end_matches('"')));
        } else if line.starts_with("  /") {
            route = line.trim_matches([' ', ':']);
            lines.insert(format!("GET {route}"));
        }
    }
}

/// The monitoring test holds the manual to what is scraped.
fn metrics(lines: &mut BTreeSet<String>) {
    let manual = shipped("docs/monitoring.md");
    let names = manual.split('`').filter(|name| name.starts_with("watchd_"));
    lines.extend(names.map(|name| format!("metric {name}")));
}

fn chart_values(at: &str, schema: &Value, root: &Value, lines: &mut BTreeSet<String>) {
    let named = schema["$ref"].as_str().and_then(|target| root.pointer(&target[1..]));
    let schema = named.unwrap_or(schema);
    for inner in schema["oneOf"].as_array().into_iter().flatten() {
        chart_values(at, inner, root, lines);
    }
    for inner in ["additionalProperties", "items"].into_iter().filter_map(|key| schema.get(key)) {
        chart_values(&format!("{at}.*"), inner, root, lines);
    }
    for (name, inner) in schema["properties"].as_object().into_iter().flatten() {
        lines.insert(format!("{at}.{name}"));
        chart_values(&format!("{at}.{name}"), inner, root, lines);
    }
}

#[test]
fn flags_routes_metrics_and_chart_values_are_as_listed() {
    let mut now = BTreeSet::new();
    for mut program in [watchd::command_line(), watchd_jepsen::Command::command()] {
        program.build();
        flags(program.get_name(), &program, &mut now);
    }
    routes(&mut now);
    metrics(&mut now);
    let schema = serde_json::from_str(&shipped("deploy/chart/values.schema.json")).unwrap();
    chart_values("chart ", &schema, &schema, &mut now);
    now.retain(|line| {
        !line.starts_with("chart .authz") && !line.starts_with("watchd-jepsen bench")
    });

    let listed = BTreeSet::from_iter(shipped(LISTING).lines().map(str::to_owned));
    // A script that passes an argument still works once that is optional.
    let is_optional_now = |line: &String| now.contains(&line.replace(", required", ""));
    let gone = Vec::from_iter(listed.difference(&now).filter(|line| !is_optional_now(line)));
    assert!(gone.is_empty(), "these were promised, and have changed or gone: {gone:#?}");
    let new = Vec::from_iter(now.difference(&listed));
    for line in new.iter().filter(|line| line.contains(", required")) {
        let command = line.split(" --").next().unwrap().split(" #").next().unwrap();
        assert!(!listed.contains(command), "scripts that run `{command}` lack this: {line}");
    }
    if std::env::var_os("WATCHD_RECORD_SURFACE").is_some() {
        let text: String = now.iter().map(|line| format!("{line}\n")).collect();
        return std::fs::write(in_repository(LISTING), text).unwrap();
    }
    assert!(new.is_empty(), "to promise these, run `make promise`: {new:#?}");
}
