//! Finds the configs in people's files: MachineConfigs, also inside ConfigMaps, Butane and bare
//! Ignition. Each becomes an [`Input`].
//!
//! A [`Reader`] makes a [`Found`] of each file, and [`Objects::gather`] joins those. Nothing stops
//! at an error, so that one run reports them all.

mod kinds;
mod machine_config;
mod specs;
mod twins;

use serde_json::{Value, json};

use self::kinds::Class;
use super::documents::{self, Position, pointer_to};
use super::errors::Errors;
use super::findings::Findings;
use super::includes::Includes;
use super::input::{Form, Input, Origin};
use super::local::LocalFiles;
use super::{butane, check};
use crate::api::names;

/// What a set of files holds.
#[derive(Default)]
pub struct Objects {
    pub configs: Vec<Input>,
    pub others: Vec<Other>,
    pub warnings: Vec<String>,
}

/// An object that is no config.
pub struct Other {
    pub object: Value,
    position: Position,
}

pub struct Reader<'a> {
    local: &'a mut dyn LocalFiles,
    /// For the Butane and Ignition configs that name none.
    role: &'a str,
    includes: Includes,
}

/// What one file holds.
#[derive(Default)]
pub struct Found {
    candidates: Vec<Candidate>,
    others: Vec<Other>,
    errors: Errors,
    warnings: Vec<String>,
    /// How many of the configs are named after the file.
    nameless: usize,
}

/// A config, with what its translation found. That counts only if the config is used.
struct Candidate {
    input: Input,
    errors: Errors,
    warnings: Vec<String>,
}

impl<'a> Reader<'a> {
    pub fn new(local: &'a mut dyn LocalFiles, role: &'a str) -> Self {
        Self {
            local,
            role,
            includes: Includes::default(),
        }
    }

    /// Messages show `file`. A config without a name is called after `stem`.
    pub fn read(&mut self, file: &str, stem: &str, bytes: &[u8]) -> Found {
        let documents = match documents::read(file, bytes) {
            Ok(documents) => documents,
            Err(error) => return Found::error(format!("{file}: {error:#}")),
        };

        let mut found = Found::default();
        for (position, object) in documents.objects {
            if documents::kind(&object) == "ConfigMap" {
                self.add_held_objects(&position, &object, &mut found);
            }
            self.add_object(position, object, stem, &mut found);
        }

        if let Some((line, key)) = documents.repeated_key {
            found.add_repeated_key(format!("{file}:{line}: {key} is given twice"));
        }
        found
    }

    fn add_object(&mut self, position: Position, object: Value, stem: &str, found: &mut Found) {
        match kinds::classify(&object) {
            Class::Config(form) => {
                let origin = Origin::new(position, form);
                let candidate = match form {
                    Form::MachineConfig => Candidate::of_machine_config(object, origin),
                    Form::Butane | Form::Ignition => self.translate(object, origin),
                };
                found.add_config(candidate, stem);
            }
            Class::Other => found.add_other(Other { object, position }),
            Class::Skipped(why) => {
                let title = title(&object);
                let warning = format!("{position}: {title} is skipped: {why}");
                found.warnings.push(warning);
                found.add_other(Other { object, position });
            }
            Class::Mistaken(problem) => {
                let position = position.join("/kind");
                found.errors.add(format!("{position}: {problem}"));
            }
        }
    }

    /// HyperShift keeps the MCO's objects as text in ConfigMaps. They get the line of their entry.
    fn add_held_objects(&mut self, position: &Position, config_map: &Value, found: &mut Found) {
        let name = config_map["metadata"]["name"].as_str().unwrap_or_default();

        for (key, text) in config_map["data"].as_object().into_iter().flatten() {
            let text = text.as_str().unwrap_or_default();
            let has_group = text.contains("machineconfiguration.openshift.io/v1");
            if !has_group && !text.contains("MachineConfig") {
                continue;
            }

            let position = position.join(&pointer_to("/data", key));
            match documents::parse(text.as_bytes()) {
                Ok(objects) => {
                    for object in objects {
                        self.add_held_object(position.clone(), object, name, found);
                    }
                }
                // It may be a script that only speaks of them.
                Err(error) if has_group => found.warnings.push(format!(
                    "{position}: ConfigMap {name}: data.{key} seems to hold a config, \
                     and is skipped: {error:#}"
                )),
                Err(_) => {}
            }
        }
    }

    fn add_held_object(&mut self, position: Position, held: Value, name: &str, found: &mut Found) {
        if held["kind"].is_string() && !matches!(kinds::classify(&held), Class::Other) {
            self.add_object(position, held, name, found);
        }
    }

    /// Of Butane or bare Ignition.
    fn translate(&mut self, object: Value, origin: Origin) -> Candidate {
        let mut input = Input {
            origin: Some(origin),
            ..Input::default()
        };
        let findings = Findings::new(input.title());

        if input.form() == Form::Butane {
            let translation = butane::translate(&object, self.local, &findings);
            input.name = translation.name.unwrap_or_default();
            input.labels = translation.labels;
            input.spec = translation.spec;
        } else {
            input.spec = json!({"config": object});
        }

        if let Some(config) = input.spec.get_mut("config") {
            self.includes.resolve(config, &findings);
        }
        let role = input.labels.entry(names::ROLE.to_owned());
        role.or_insert_with(|| self.role.to_owned());

        let (errors, warnings) = findings.finish();
        Candidate {
            input,
            errors,
            warnings,
        }
    }
}

impl Candidate {
    fn of_machine_config(object: Value, origin: Origin) -> Self {
        let (input, errors) = machine_config::input(object, origin);

        Self {
            input,
            errors,
            warnings: Vec::new(),
        }
    }
}

impl Found {
    /// For a file that cannot be read.
    pub fn error(message: String) -> Self {
        Self {
            errors: message.into(),
            ..Self::default()
        }
    }

    fn add_config(&mut self, mut candidate: Candidate, stem: &str) {
        let input = &mut candidate.input;

        if input.name.is_empty() {
            input.name = match input.form() {
                Form::MachineConfig => stem.to_owned(),
                Form::Butane | Form::Ignition => object_name(stem),
            };

            // Padded, so that the nameless configs of one file merge in the file's order.
            self.nameless += 1;
            if self.nameless > 1 {
                input.name += &format!("-{:05}", self.nameless);
            }
        }

        self.candidates.push(candidate);
    }

    fn add_other(&mut self, other: Other) {
        self.warnings.extend(other.spec_warnings());

        self.others.push(other);
    }

    /// kubectl takes the later value, and Butane refuses the file.
    fn add_repeated_key(&mut self, problem: String) {
        let mut candidates = self.candidates.iter_mut();

        match candidates.find(|candidate| candidate.input.form() == Form::Butane) {
            Some(butane) => butane.errors.add(format!("{problem}; join the two")),
            None => {
                let warning = format!("{problem}, and only the later one counts; join the two");
                self.warnings.push(warning);
            }
        }
    }
}

impl Objects {
    /// With an error in any file, it fails with those of all files and of all their configs.
    pub fn gather(files: impl IntoIterator<Item = Found>) -> Result<Self, Errors> {
        let mut objects = Self::default();
        let mut candidates = Vec::new();
        let mut errors = Errors::default();

        for found in files {
            candidates.extend(found.candidates);
            errors.add_all(found.errors);
            objects.others.extend(found.others);
            objects.warnings.extend(found.warnings);
        }
        objects.warnings.extend(twins::drop_twins(&mut candidates));

        for candidate in candidates {
            errors.add_all(candidate.errors);
            objects.configs.push(candidate.input);
            objects.warnings.extend(candidate.warnings);
        }
        if errors.is_empty() {
            return Ok(objects);
        }

        if let Err(error) = check(&objects.configs) {
            errors.add_all(
                error
                    .downcast()
                    .unwrap_or_else(|other| other.to_string().into()),
            );
        }
        Err(errors)
    }

    /// The last such object.
    pub fn find(&self, kind: &str, name: &str) -> Option<&Other> {
        self.others.iter().rfind(|Other { object, .. }| {
            documents::kind(object) == kind && object["metadata"]["name"] == name
        })
    }
}

/// Such as `KubeletConfig max-pods`.
pub fn title(object: &Value) -> String {
    let name = object["metadata"]["name"].as_str().unwrap_or_default();

    format!("{} {name}", documents::kind(object))
        .trim()
        .to_owned()
}

/// A file's name as one that Kubernetes accepts: `50_My Chrony` is `50-my-chrony`.
fn object_name(stem: &str) -> String {
    let lower = stem.to_lowercase();
    let words = lower.split(|c: char| !c.is_ascii_alphanumeric());
    let words: Vec<&str> = words.filter(|word| !word.is_empty()).collect();

    if words.is_empty() {
        "config".to_owned()
    } else {
        words.join("-")
    }
}
