//! Which edits go on top of the last good build, while a newer build has failed.
//!
//! An edit that was waiting for the build when it failed may need what that installs, so it goes
//! on waiting. Any later edit goes out. This is a three-way merge, item by item: a file, a unit's
//! state, an account, or the kernel arguments.

use std::collections::BTreeMap;

use super::changes::differing_keys;
use super::publish::Suppliers;
use crate::api::revision::Source;
use crate::api::some_of;
use crate::config::rendered::{Kind, Rendered};
use crate::image::record::Record;

/// Beyond this many, waiting items are counted instead of named.
const NAMED: usize = 5;

/// One thing at three times.
#[derive(Clone, Copy)]
pub struct Versions<'a, T> {
    /// What nodes have been given.
    pub good: &'a T,
    /// What the configs said at the last merge, or else when the build failed.
    pub before: &'a T,
    pub now: &'a T,
}

pub struct Merged {
    pub rendered: Rendered,
    /// The items that are not as the configs now say.
    pub waiting: Vec<String>,
}

impl<'a, T> Versions<'a, T> {
    pub fn part<U>(&self, part: impl Fn(&'a T) -> &'a U) -> Versions<'a, U> {
        Versions {
            good: part(self.good),
            before: part(self.before),
            now: part(self.now),
        }
    }
}

pub fn merge(versions: Versions<'_, Rendered>) -> Merged {
    let Versions { good, now, .. } = versions;
    let mut rendered = Rendered {
        entries: merge_items(versions.part(|config| &config.entries)),
        enabled: merge_items(versions.part(|config| &config.enabled)),
        users: merge_items(versions.part(|config| &config.users)),
        kernel_arguments: choose(versions.part(|config| &config.kernel_arguments)).clone(),
        fips: *choose(versions.part(|config| &config.fips)),
        // The rest is what builds install.
        ..good.clone()
    };

    // Taking access away must never wait, and an account that exists needs nothing of a build.
    for name in good.users.keys() {
        match now.users.get(name) {
            Some(user) => rendered.users.insert(name.clone(), user.clone()),
            None => rendered.users.remove(name),
        };
    }

    // Nor is a file pushed in clear once it has been declared secret.
    for (path, entry) in &mut rendered.entries {
        if let Some(declared) = now.entries.get(path)
            && matches!(
                (&entry.kind, &declared.kind),
                (Kind::File(_), Kind::Secret(_))
            )
        {
            entry.clone_from(declared);
        }
    }

    Merged {
        waiting: differences(&rendered, now),
        rendered,
    }
}

pub fn merge_suppliers(versions: Versions<'_, Suppliers>) -> Suppliers {
    merge_items(versions)
}

/// So that the revision in which a waiting edit does go out names it as its cause.
pub fn merge_sources(versions: Versions<'_, Vec<Source>>) -> Vec<Source> {
    let by_name = |sources: &[Source]| -> BTreeMap<String, Source> {
        let named = |source: &Source| (source.name.clone(), source.clone());
        sources.iter().map(named).collect()
    };
    let mut merged = merge_items(Versions {
        good: &by_name(versions.good),
        before: &by_name(versions.before),
        now: &by_name(versions.now),
    });

    let in_order = versions.good.iter().chain(versions.now);
    in_order
        .filter_map(|source| merged.remove(&source.name))
        .collect()
}

/// The config to append to the last good build. `record` is that of the good config's image, and
/// tells which appended lines the build has already. `recipe::on_top` cannot, since it goes by
/// `buildInputs`, which may have changed with the failed build.
pub fn on_top(rendered: &Rendered, good: &Rendered, record: &Record) -> Rendered {
    let mut top = rendered.clone();

    let in_build = record.entries.iter().filter(|(_, entry)| entry.as_in_base);
    for (path, recorded) in in_build {
        let path = recorded.declared.as_ref().unwrap_or(path);

        if let Some(entry) = top.entries.get_mut(path)
            && good.entries.get(path) == Some(entry)
            && let Kind::Appended(bytes) = &mut entry.kind
        {
            bytes.clear();
        }
    }
    top
}

/// What the pool's status says of it.
pub fn warning(waiting: &[String]) -> String {
    let rule = "until a build succeeds, edits go on top of the last good one";
    if waiting.is_empty() {
        return rule.to_owned();
    }

    format!(
        "{rule}, but these came with the failed build and wait for it: {}; edit one again to send \
         it without",
        some_of(waiting, NAMED)
    )
}

fn choose<T: PartialEq>(versions: Versions<'_, T>) -> &T {
    if versions.now == versions.before {
        versions.good
    } else {
        versions.now
    }
}

fn merge_items<T: Clone + PartialEq>(
    versions: Versions<'_, BTreeMap<String, T>>,
) -> BTreeMap<String, T> {
    let mut merged = BTreeMap::new();

    for name in versions.good.keys().chain(versions.now.keys()) {
        let item = Versions {
            good: &versions.good.get(name),
            before: &versions.before.get(name),
            now: &versions.now.get(name),
        };

        if let Some(chosen) = *choose(item) {
            merged.insert(name.clone(), chosen.clone());
        }
    }
    merged
}

fn differences(a: &Rendered, b: &Rendered) -> Vec<String> {
    let mut items = Vec::new();

    items.extend(differing_keys(&a.entries, &b.entries).cloned());
    items.extend(differing_keys(&a.enabled, &b.enabled).map(|unit| format!("the state of {unit}")));
    items.extend(differing_keys(&a.users, &b.users).map(|user| format!("the account {user}")));

    if a.kernel_arguments != b.kernel_arguments || a.fips != b.fips {
        items.push("the kernel arguments".to_owned());
    }
    items
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;

    use super::*;
    use crate::config::rendered::{Entry, User};

    fn files(files: &[(&str, &'static str)]) -> Rendered {
        let entry = |&(path, text): &(&str, &'static str)| {
            (path.to_owned(), Entry::plain(Kind::File(Bytes::from(text))))
        };

        Rendered {
            entries: files.iter().map(entry).collect(),
            ..Rendered::default()
        }
    }

    fn keys(user: &str, keys: &[&str]) -> Rendered {
        let account = User {
            ssh_keys: keys.iter().map(ToString::to_string).collect(),
            password: None,
        };

        Rendered {
            users: [(user.to_owned(), account)].into(),
            ..Rendered::default()
        }
    }

    fn merged(good: &Rendered, before: &Rendered, now: &Rendered) -> Merged {
        merge(Versions { good, before, now })
    }

    #[test]
    fn what_came_with_the_build_waits_and_what_came_later_goes() {
        let good = files(&[("/edited", "1"), ("/deleted", "1"), ("/later", "1")]);
        let before = files(&[("/edited", "2"), ("/added", "2"), ("/later", "1")]);
        let now = files(&[("/edited", "2"), ("/added", "2"), ("/new", "3")]);

        let merged = merged(&good, &before, &now);

        let expected = files(&[("/edited", "1"), ("/deleted", "1"), ("/new", "3")]);
        assert_eq!(merged.rendered, expected);
        assert_eq!(merged.waiting, ["/added", "/deleted", "/edited"]);
    }

    #[test]
    fn a_waiting_item_goes_when_it_is_edited_again() {
        let [good, before, now] = ["1", "2", "3"].map(|text| files(&[("/a", text)]));

        assert_eq!(merged(&good, &before, &now).rendered, now);
        assert_eq!(merged(&now, &now, &before).rendered, before);
    }

    #[test]
    fn a_revoked_key_never_waits_and_a_new_account_does() {
        let good = keys("core", &["a", "b"]);

        for revoked in [keys("core", &["a"]), Rendered::default()] {
            assert_eq!(merged(&good, &revoked, &revoked).rendered, revoked);
        }

        let new = keys("app", &["c"]);
        assert_eq!(merged(&good, &new, &new).waiting, ["the account app"]);
    }

    #[test]
    fn a_file_that_became_secret_is_not_pushed_again() {
        let good = files(&[("/key", "in clear")]);
        let mut now = good.clone();
        now.entries.get_mut("/key").unwrap().kind = Kind::Secret("id".into());

        assert_eq!(merged(&good, &now, &now).rendered, now);
    }

    #[test]
    fn nothing_claims_the_packages_that_were_not_installed() {
        let good = Rendered::default();
        let now = Rendered {
            extensions: ["kerberos".to_owned()].into(),
            ..Rendered::default()
        };

        assert_eq!(merged(&good, &good, &now).rendered, good);
    }

    #[test]
    fn a_waiting_config_keeps_its_old_fingerprint() {
        let sources = |all: &[(&str, &str)]| -> Vec<Source> {
            let source = |&(name, fingerprint): &(&str, &str)| Source {
                name: name.into(),
                fingerprint: fingerprint.into(),
            };
            all.iter().map(source).collect()
        };

        let merged = merge_sources(Versions {
            good: &sources(&[("a", "1")]),
            before: &sources(&[("a", "2"), ("b", "2")]),
            now: &sources(&[("a", "2"), ("b", "2"), ("c", "3")]),
        });

        assert_eq!(merged, sources(&[("a", "1"), ("c", "3")]));
    }
}
