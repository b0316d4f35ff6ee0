//! Remembers which configs name each path during a merge, for messages and for `laminate blame`.

use std::collections::BTreeMap;

use crate::config::input::Title;

#[derive(Default)]
pub struct Suppliers {
    /// In merge order.
    configs: Vec<Config>,
    by_path: BTreeMap<String, Mentions>,
}

#[derive(Default)]
struct Mentions {
    /// Indices into `configs`.
    indices: Vec<usize>,
    /// Where the last of them has it.
    pointer: String,
}

struct Config {
    name: String,
    title: Title,
}

impl Suppliers {
    /// The paths that are added from now on are this config's.
    pub fn start_config(&mut self, name: String, title: Title) {
        self.configs.push(Config { name, title });
    }

    pub fn add(&mut self, path: String, pointer: &str) {
        let current = self.configs.len() - 1;
        let mentions = self.by_path.entry(path).or_default();

        if mentions.indices.last() != Some(&current) {
            mentions.indices.push(current);
        }
        pointer.clone_into(&mut mentions.pointer);
    }

    pub fn path_count(&self) -> usize {
        self.by_path.len()
    }

    /// The start of a message about `path`: the last config that names it, and the path.
    pub fn blame(&self, path: &str) -> String {
        if let Some(Mentions { indices, pointer }) = self.by_path.get(path)
            && let Some(&last) = indices.last()
        {
            return format!("{}: {path}", self.configs[last].title.at(pointer));
        }

        path.to_owned()
    }

    pub fn config_names(&self) -> Vec<String> {
        self.configs
            .iter()
            .map(|config| config.name.clone())
            .collect()
    }

    pub fn into_names_by_path(self) -> BTreeMap<String, Vec<String>> {
        let mut by_path = BTreeMap::new();
        for (path, Mentions { indices, .. }) in self.by_path {
            let names = indices
                .iter()
                .map(|&index| self.configs[index].name.clone());
            by_path.insert(path, names.collect());
        }

        by_path
    }
}
