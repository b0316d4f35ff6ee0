//! Merges decoded configs, in order, into a rendered config. Later wins, field by field.
//!
//! All configs are first laid over each other (`overlay`). What results becomes the rendered
//! config's entries (`entries`), which are then checked as a whole (`tree`).

mod command_line;
mod entries;
mod overlay;
mod suppliers;
mod tree;

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;

use anyhow::{Result, bail, ensure};

use self::command_line::CommandLine;
pub use self::command_line::check_command_line;
use self::suppliers::Suppliers;
use super::budget::{Budget, MAX_PATHS};
use super::decode::{Machine, Node, Spec, Unit, User};
use super::errors::Errors;
use super::rendered::{Password, Rendered};
use super::rendering::{Rendering, SSH_KEYS, UnitSwitches, Written};
use super::source::Fetched;

#[derive(Default)]
struct Merger {
    /// By path.
    nodes: BTreeMap<String, Node>,
    /// By name.
    units: BTreeMap<String, Unit>,
    command_line: CommandLine,
    suppliers: Suppliers,
    rendered: Rendered,
    written: Written,
    /// The users whose keys some config lists.
    with_key_list: BTreeSet<String>,
    errors: Errors,
    warnings: Vec<String>,
}

pub fn merge(specs: Vec<Spec>, fetched: &Fetched, mut budget: Budget) -> Result<Rendering> {
    let mut merger = Merger::default();
    for spec in specs {
        merger.add(spec);
    }

    let paths = merger.suppliers.path_count();
    ensure!(
        paths <= MAX_PATHS,
        "the configs declare {paths} paths, and the limit is {MAX_PATHS}"
    );

    merger.render_nodes(fetched, &mut budget);
    merger.render_units();
    merger.check_tree(&mut budget);
    if let Err(error) = merger.render_machine() {
        merger.errors.add(format!("{error:#}"));
    }
    take(&mut merger.errors).into_result()?;

    Ok(merger.finish())
}

impl Merger {
    fn add(&mut self, spec: Spec) {
        self.command_line
            .add(&spec.title, &spec.machine.kernel_arguments);
        self.suppliers.start_config(spec.name, spec.title);

        for node in spec.nodes {
            self.add_node(node);
        }
        for unit in spec.units {
            self.add_unit(unit);
        }
        for user in spec.users {
            self.add_user(user);
        }

        self.add_machine(spec.machine);
        self.warnings.extend(spec.warnings);
    }

    fn add_node(&mut self, node: Node) {
        self.suppliers.add(node.path.clone(), &node.pointer);

        let merged = match self.nodes.remove(&node.path) {
            Some(earlier) => overlay::node(earlier, node),
            None => node,
        };
        self.nodes.insert(merged.path.clone(), merged);
    }

    fn add_unit(&mut self, unit: Unit) {
        for dropin in unit.dropins.keys() {
            self.suppliers.add(unit.dropin_path(dropin), &unit.pointer);
        }
        if unit.contents.is_some() || unit.enabled.is_some() || unit.mask.is_some() {
            self.suppliers.add(unit.path(), &unit.pointer);
        }

        let earlier = self.units.remove(&unit.name).unwrap_or_default();
        let merged = overlay::unit(earlier, unit);
        self.units.insert(merged.name.clone(), merged);
    }

    fn add_user(&mut self, user: User) {
        if !user.ssh_keys.is_empty() {
            self.suppliers.add(SSH_KEYS.to_owned(), &user.pointer);
        }

        if user.lists_keys {
            self.with_key_list.insert(user.name.clone());
        }

        let merged = self.rendered.users.entry(user.name).or_default();
        merged.ssh_keys.extend(user.ssh_keys);

        match user.password_hash {
            // An empty hash in /etc/shadow would let anyone in.
            Some(hash) if hash.is_empty() => merged.password = None,
            Some(hash) => merged.password = Some(Password::Hash(hash)),
            None => {}
        }
    }

    fn add_machine(&mut self, machine: Machine) {
        let written = &mut self.written;
        written.kernel_arguments.extend(machine.kernel_arguments);
        written.extensions.extend(machine.extensions);

        // As in the MCO, a later config cannot turn FIPS off or go back to the default kernel.
        written.fips = written.fips.max(machine.fips);
        if let Some(kernel_type) = machine.kernel_type {
            let was_default = written.kernel_type.as_deref().is_none_or(is_default_kernel);
            if was_default || !is_default_kernel(&kernel_type) {
                written.kernel_type = Some(kernel_type);
            }
        }

        if machine.os_image_url.is_some() {
            self.rendered.os_image_url = machine.os_image_url;
        }
    }

    fn render_nodes(&mut self, fetched: &Fetched, budget: &mut Budget) {
        for (path, node) in take(&mut self.nodes) {
            if budget.is_exceeded() || self.errors.is_full() {
                break;
            }

            let entry = match entries::of_node(node, fetched, budget) {
                Ok(entry) => entry,
                Err(error) => {
                    let place = self.suppliers.blame(&path);
                    self.errors.add(format!("{place}: {error:#}"));
                    continue;
                }
            };

            for problem in entries::warnings(&path, &entry) {
                self.warn(&path, &problem);
            }
            self.rendered.entries.insert(path, entry);
        }
    }

    fn check_tree(&mut self, budget: &mut Budget) {
        if let Err(errors) = tree::check(&self.rendered, &self.suppliers, budget) {
            self.errors.add_all(errors);
        }
    }

    fn render_units(&mut self) {
        for unit in take(&mut self.units).into_values() {
            for path in entries::add_unit(&mut self.rendered.entries, &unit) {
                self.warn(
                    &path,
                    "it is declared under both storage and systemd.units, and the unit wins \
                     whatever the order; declare it under systemd.units alone",
                );
            }

            match unit.enabled {
                Some(true) if unit.is_masked() => {
                    self.warn(
                        &unit.path(),
                        "the unit is masked, so enabling it has no effect",
                    );
                }
                Some(enabled) => {
                    self.rendered.enabled.insert(unit.name.clone(), enabled);
                }
                None => {}
            }

            let switches = UnitSwitches {
                enabled: unit.enabled,
                mask: unit.is_masked(),
            };
            self.written.units.insert(unit.name, switches);
        }
    }

    fn render_machine(&mut self) -> Result<()> {
        if let Some(warning) = self.command_line.check_length()? {
            self.warnings.push(warning);
        }

        let rendered = &mut self.rendered;
        let written = &self.written;
        rendered.kernel_arguments = take(&mut self.command_line.arguments);
        rendered.extensions = written.extensions.iter().cloned().collect();
        rendered.fips = written.fips == Some(true);

        if let Some(kernel) = &written.kernel_type
            && !is_default_kernel(kernel)
        {
            if rendered.extensions.contains("kernel-devel") {
                bail!(
                    "spec.extensions: kernel-devel is for the default kernel, \
                     and spec.kernelType is {kernel}; remove one"
                );
            }
            rendered.kernel_type = Some(kernel.clone());
        }

        Ok(())
    }

    fn finish(mut self) -> Rendering {
        let users = &mut self.rendered.users;
        for name in &self.with_key_list {
            if users.get(name).is_some_and(|user| user.ssh_keys.is_empty()) {
                self.warnings.push(format!(
                    "user {name}: an empty sshAuthorizedKeys leaves the keys that a node was \
                     installed with; to revoke those, declare .ssh/authorized_keys.d/ignition in \
                     that user's home as an empty file"
                ));
            }
        }
        users.retain(|_, user| !user.ssh_keys.is_empty() || user.password.is_some());

        let mut seen = BTreeSet::new();
        self.warnings.retain(|warning| seen.insert(warning.clone()));

        Rendering {
            rendered: self.rendered,
            written: self.written,
            order: self.suppliers.config_names(),
            suppliers: self.suppliers.into_names_by_path(),
            warnings: self.warnings,
        }
    }

    fn warn(&mut self, path: &str, problem: &str) {
        let place = self.suppliers.blame(path);
        self.warnings.push(format!("{place}: {problem}"));
    }
}

fn is_default_kernel(kernel_type: &str) -> bool {
    matches!(kernel_type, "" | "default")
}
