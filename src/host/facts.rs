//! What the disruption rules ask of this host, and running the programs that they name.
//!
//! `plan::disruption` puts the questions and weighs the answers.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use super::{Host, command};
use crate::plan::disruption::Facts;

/// A sysctl belongs to one of these namespaces, and a pod shares only some with its host.
const ENTER_NAMESPACES: [&str; 5] = ["--target=1", "--ipc", "--net", "--uts", "--"];

impl Host {
    /// As [`Self::run`], in every namespace of the host's own services.
    pub fn run_as_host(&self, argv: &[impl AsRef<str>]) -> Result<String> {
        let words: Vec<&str> = argv.iter().map(AsRef::as_ref).collect();
        let (program, args) = words.split_first().context("no program is named")?;
        if !self.enter {
            return self.run(program, args);
        }

        self.run("nsenter", &[&ENTER_NAMESPACES[..], &words].concat())
            .map_err(|error| command::shown_as(error, program, args))
    }
}

impl Facts for Host {
    fn has_path(&self, path: &str) -> Result<bool> {
        Ok(self.root.find(path)?.is_some())
    }

    fn can_run(&self, program: &str) -> bool {
        if program.starts_with('/') {
            return self.root.join(program).exists();
        }

        self.has_program(program)
    }

    fn output(&self, argv: &[String]) -> Result<String> {
        self.run_as_host(argv)
    }

    fn unit(&self, name: &str, properties: &[&str]) -> Result<BTreeMap<String, String>> {
        let properties = format!("--property={}", properties.join(","));
        let shown = self.run("systemctl", &["show", &properties, "--", name])?;

        let pairs = shown.lines().filter_map(|line| line.split_once('='));
        Ok(pairs
            .map(|(key, value)| (key.to_owned(), value.to_owned()))
            .collect())
    }
}
