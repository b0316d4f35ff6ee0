//! The reference of commands, from their definitions for clap.

use std::collections::BTreeMap;

use clap::{Arg, Command, CommandFactory};

use super::{code_list, prose, sentence, table};
use crate::cli::Cli;

const INTRODUCTION: &str = "\
# Commands

To look up a command's flags, find it here or run `laminate COMMAND --help`. As a kubectl plugin it is
`kubectl laminate COMMAND`. Results go to standard output, and warnings and progress to standard error.";

/// The flags under each heading of the help, with the commands that have just those.
type Groups = BTreeMap<(String, Vec<[String; 2]>), Vec<String>>;

pub fn page() -> Vec<String> {
    let mut cli = Cli::command().disable_help_subcommand(true);
    cli.build();

    let mut commands: Vec<Command> = cli.get_subcommands().cloned().collect();
    commands.retain(|command| !command.is_hide_set());

    let summary = |command: &Command| {
        let name = command.get_name();
        [format!("[`{name}`](#{name})"), about(command)]
    };
    let overview = table(["Command", "Does"], commands.iter().map(summary).collect());
    let mut blocks = vec![INTRODUCTION.to_owned(), overview];

    let groups = groups(&commands);
    for command in &mut commands {
        blocks.extend(section(command, &groups));
    }
    for ((heading, rows), _) in groups.into_iter().filter(|(_, users)| users.len() > 1) {
        blocks.push(format!("## {heading}"));
        blocks.push(table(["Flag", "Meaning"], rows));
    }

    blocks
}

fn groups(commands: &[Command]) -> Groups {
    let mut groups = Groups::new();

    for command in commands {
        let mut by_heading: BTreeMap<&str, Vec<[String; 2]>> = BTreeMap::new();
        for argument in arguments(command) {
            if let Some(heading) = argument.get_help_heading() {
                by_heading.entry(heading).or_default().push(row(argument));
            }
        }

        for (heading, rows) in by_heading {
            let users = groups.entry((heading.to_owned(), rows)).or_default();
            users.push(command.get_name().to_owned());
        }
    }

    groups
}

/// Flags that several commands share are listed once, at the end of the page.
fn section(command: &mut Command, groups: &Groups) -> Vec<String> {
    let name = command.get_name().to_owned();
    let usage = command.render_usage().to_string();
    let mut blocks = vec![
        format!("## {name}"),
        prose(&about(command)),
        format!("```text\n{usage}{}\n```", examples(command)),
    ];

    let own = arguments(command).filter(|argument| argument.get_help_heading().is_none());
    let mut rows: Vec<[String; 2]> = own.map(row).collect();
    let mut links = Vec::new();

    for ((heading, group), users) in groups.iter().filter(|(_, users)| users.contains(&name)) {
        if users.len() == 1 {
            rows.extend_from_slice(group);
        } else {
            let words = heading.to_lowercase();
            links.push(format!("[{words}](#{})", words.replace(' ', "-")));
        }
    }

    if !rows.is_empty() {
        blocks.push(table(["Argument", "Meaning"], rows));
    }
    if !links.is_empty() {
        blocks.push(format!("It takes the {}.", links.join(" and the ")));
    }
    blocks
}

fn about(command: &Command) -> String {
    sentence(
        &command
            .get_about()
            .map(ToString::to_string)
            .unwrap_or_default(),
    )
}

fn examples(command: &Command) -> String {
    let examples = command.get_after_help();

    examples.map_or(String::new(), |examples| format!("\n\n{examples}"))
}

fn arguments(command: &Command) -> impl Iterator<Item = &Arg> {
    let is_listed = |argument: &&Arg| !argument.is_hide_set() && argument.get_id() != "help";

    command.get_arguments().filter(is_listed)
}

fn row(argument: &Arg) -> [String; 2] {
    let short = argument.get_short().map(|short| format!("-{short}, "));
    let name = format!("`{}{argument}`", short.unwrap_or_default());

    let help = argument.get_long_help().or(argument.get_help());
    let mut meaning = Vec::from_iter(help.map(|help| sentence(&help.to_string())));

    if argument.get_action().takes_values() {
        let choices = argument.get_possible_values();
        if !choices.is_empty() {
            let names = choices.iter().map(|choice| choice.get_name());
            meaning.push(format!("One of {}.", code_list(names)));
        }

        let defaults = argument.get_default_values();
        if !defaults.is_empty() {
            let values = defaults.iter().map(|value| value.to_string_lossy());
            meaning.push(format!("Default: {}.", code_list(values)));
        }
    }
    if let Some(variable) = argument.get_env() {
        meaning.push(format!("Also set by `{}`.", variable.to_string_lossy()));
    }

    [name, meaning.join(" ")]
}

#[test]
fn every_command_and_argument_has_a_description() {
    let mut cli = Cli::command().disable_help_subcommand(true);
    cli.build();

    for command in cli.get_subcommands() {
        let name = command.get_name();
        assert!(command.get_about().is_some(), "{name}");

        for argument in arguments(command) {
            assert!(argument.get_help().is_some(), "{name} {argument}");
        }
    }
}
