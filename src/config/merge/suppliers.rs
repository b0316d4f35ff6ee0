//! Remembers which configs name each path during a merge, for messages and for `laminate blame`.

use std::collections::BTreeMap;

#[derive(Default)]
pub struct Suppliers {
    /// In merge order.
    configs: Vec<Config>,
    /// Indices into `configs`.
    by_path: BTreeMap<String, Vec<usize>>,
}

struct Config {
    name: String,
    title: String,
}

impl Suppliers {
    /// The paths that are added from now on are this config's.
    pub fn start_config(&mut self, name: String, title: String) {
        self.configs.push(Config { name, title });
    }

    pub fn add(&mut self, path: String) {
        let current = self.configs.len() - 1;
        let indices = self.by_path.entry(path).or_default();

        if indices.last() != Some(&current) {
            indices.push(current);
        }
    }

    pub fn path_count(&self) -> usize {
        self.by_path.len()
    }

    /// The start of a message about `path`: the last config that names it, and the path.
    pub fn blame(&self, path: &str) -> String {
        match self.by_path.get(path).and_then(|indices| indices.last()) {
            Some(&last) => format!("{}: {path}", self.configs[last].title),
            None => path.to_owned(),
        }
    }

    pub fn config_names(&self) -> Vec<String> {
        self.configs
            .iter()
            .map(|config| config.name.clone())
            .collect()
    }

    pub fn into_names_by_path(self) -> BTreeMap<String, Vec<String>> {
        let mut by_path = BTreeMap::new();
        for (path, indices) in self.by_path {
            let names = indices
                .iter()
                .map(|&index| self.configs[index].name.clone());
            by_path.insert(path, names.collect());
        }

        by_path
    }
}
