//! Brings into an Ignition config those that it names in `ignition.config.merge` or `replace`, as
//! Ignition would at a first boot.
//!
//! This is for Butane and bare Ignition files, and for the configs that they hold themselves. A
//! remote one stays where it is, for `decode` to warn of.

mod overlay;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::budget::Budget;
use super::decode::{self, Version};
use super::documents;
use super::fields::{Fields, is_blank};
use super::findings::{Findings, Place};
use super::input::{Form, Input, Origin};
use super::source::Source;

const MAX_CONFIGS: usize = 1000;
const MAX_DEPTH: usize = 10;

/// Counts what all files have brought in, since a small config can hold a great many.
#[derive(Default)]
pub struct Includes {
    budget: Budget,
    configs: usize,
    depth: usize,
}

/// An entry of `merge`, or `replace`.
enum Included {
    Config(Value),
    Remote,
}

impl Includes {
    pub fn resolve(&mut self, config: &mut Value, findings: &Findings) {
        let Some(section) = config.pointer("/ignition/config").cloned() else {
            return;
        };
        if version_of(config).is_none_or(Version::is_2) {
            return;
        }

        let place = Place::top_level("ignition").key("config");
        let (replacement, merged) = Fields::new(place, Some(&section), findings).read(|fields| {
            let replacement = fields.object("replace", |resource| self.read(resource));
            let merged = fields.list("merge", |item| Some(self.read(item)));

            (replacement, merged)
        });

        if let Some(Included::Config(replacement)) = replacement {
            if says_more_than_its_replacement(config) {
                let place = Place::top_level("ignition").key("config").key("replace");
                findings.warn(
                    &place,
                    "this takes the place of all else here; use merge instead",
                );
            }
            *config = replacement;
            return;
        }

        let mut children = Vec::new();
        let mut remotes = Vec::new();
        for (index, included) in merged.into_iter().enumerate() {
            match included {
                Some(Included::Config(child)) => children.push(child),
                Some(Included::Remote) => remotes.push(section["merge"][index].clone()),
                None => {}
            }
        }

        set_remotes(config, remotes, replacement.map(|_| &section["replace"]));
        for child in children {
            merge_child(config, child);
        }
    }

    /// `None` if it is absent or wrong.
    fn read(&mut self, resource: &mut Fields<'_>) -> Option<Included> {
        let Source::Inline(bytes) = decode::source(resource, &mut self.budget)? else {
            return Some(Included::Remote);
        };

        let child = self
            .parse(&bytes)
            .map_err(|error| resource.refuse_whole(error));
        let mut child = child.ok()?;

        // Alone, since its faults have no line in the result, and a merge would hide some.
        let findings = Findings::new(child.title());
        let mut errors = decode::spec(&child, &mut self.budget)
            .err()
            .unwrap_or_default();

        self.depth += 1;
        self.resolve(&mut child.spec["config"], &findings);
        self.depth -= 1;

        let (nested_errors, warnings) = findings.finish();
        errors.add_all(nested_errors);
        for warning in warnings {
            resource.warn_of_whole(warning);
        }
        for error in errors.messages() {
            resource.refuse_whole(error);
        }

        let config = child.spec["config"].take();
        errors.is_empty().then_some(Included::Config(config))
    }

    fn parse(&mut self, bytes: &[u8]) -> Result<Input> {
        self.configs += 1;
        ensure!(
            self.configs <= MAX_CONFIGS && self.depth < MAX_DEPTH,
            "the limit is {MAX_CONFIGS} included configs, {MAX_DEPTH} deep; \
             give them as files of their own"
        );

        let objects = documents::read("included config", bytes)?.objects;
        let only: Option<[_; 1]> = objects.try_into().ok();
        let [(position, config)] = only.context("it must hold one Ignition config")?;

        if !config["variant"].is_null() {
            bail!("it is Butane, and must be Ignition; give it as a file of its own");
        }
        ensure!(
            version_of(&config).is_some_and(|version| !version.is_2()),
            "it must be an Ignition config with an ignition.version from 3.0.0 to 3.6.0"
        );

        Ok(Input {
            origin: Some(Origin::new(position, Form::Ignition)),
            spec: json!({"config": config}),
            ..Input::default()
        })
    }
}

/// The result has the newer of the two versions.
fn merge_child(config: &mut Value, child: Value) {
    let mut version = config["ignition"]["version"].clone();
    if version_of(&child) >= version_of(config) {
        version = child["ignition"]["version"].clone();
    }

    overlay::merge(config, child);
    config["ignition"]["version"] = version;
}

fn version_of(config: &Value) -> Option<Version> {
    Version::parse(config["ignition"]["version"].as_str()?).ok()
}

fn says_more_than_its_replacement(config: &Value) -> bool {
    let mut sections = config.as_object().into_iter().flatten();

    sections.any(|(name, section)| name != "ignition" && !is_blank(section))
        || !is_blank(&config["ignition"]["config"]["merge"])
}

/// Leaves only these in `ignition.config`.
fn set_remotes(config: &mut Value, merged: Vec<Value>, replacement: Option<&Value>) {
    if let Some(header) = config["ignition"].as_object_mut() {
        header.remove("config");
    }

    if !merged.is_empty() {
        config["ignition"]["config"]["merge"] = json!(merged);
    }
    if let Some(replacement) = replacement {
        config["ignition"]["config"]["replace"] = replacement.clone();
    }
}
