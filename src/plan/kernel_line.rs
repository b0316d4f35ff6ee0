//! A node's kernel command line and its next image → the arguments to take out and to add.
//!
//! Three parties ask for arguments: the configs, the image's `kargs.d`, and the boot fallback.
//! Only the configs' have an order, and only a change to those or to `kargs.d` costs a reboot.

use crate::config::kernel_arguments::{replace, satisfied};

/// A bootloader can count only boots that end, so a panic or a failed initramfs must reboot.
const FOR_FALLBACK: [&str; 3] = ["panic=30", "rd.emergency=reboot", "rd.shell=0"];

#[derive(Clone, Copy, Default)]
pub struct Facts<'a> {
    /// What the node booted with.
    pub line: &'a [String],
    /// Those of the running revision.
    pub old: &'a [String],
    /// Those of the next revision's configs.
    pub new: &'a [String],
    pub booted_image: &'a [String],
    pub next_image: &'a [String],
    /// Whether the node reboots whatever is decided here.
    pub is_rebooting: bool,
    pub has_boot_fallback: bool,
    /// For a restore: what the node booted with before laminate.
    pub original: Option<&'a [String]>,
}

#[derive(Debug, PartialEq)]
pub struct Arguments {
    /// Those that the next revision answers for.
    pub managed: Vec<String>,
    /// `None` if the running line is right.
    pub edit: Option<Edit>,
}

/// As [`replace`] takes them.
#[derive(Debug, Default, PartialEq)]
pub struct Edit {
    pub old: Vec<String>,
    pub new: Vec<String>,
}

impl Edit {
    pub fn applied_to(&self, line: &[String]) -> Vec<String> {
        replace(line, &self.old, &self.new)
    }
}

pub fn decide(facts: Facts<'_>) -> Arguments {
    let managed = managed(facts);
    let dropped = dropped(facts, &managed);
    let must_edit = !dropped.is_empty() || !satisfied(facts.line, facts.old, &managed);

    let mut edit = Edit {
        old: [facts.old, &dropped].concat(),
        new: managed.clone(),
    };
    let is_rebooting = facts.is_rebooting || must_edit || facts.booted_image != facts.next_image;
    let added = if is_rebooting {
        lacking(facts, edit.applied_to(facts.line))
    } else {
        Vec::new()
    };

    if !must_edit && added.is_empty() {
        return Arguments {
            managed,
            edit: None,
        };
    }

    edit.new = [added, edit.new].concat();
    Arguments {
        managed,
        edit: Some(edit),
    }
}

/// The configs' arguments, and those that they have given up to the image or the original line.
fn managed(facts: Facts<'_>) -> Vec<String> {
    let stays =
        |argument: &&String| facts.next_image.contains(argument) || is_original(facts, argument);
    let given_up = facts
        .old
        .iter()
        .filter(|argument| !facts.new.contains(argument));
    let inherited = given_up.filter(stays);

    inherited.chain(facts.new).cloned().collect()
}

/// What only the booted image asked for, and in a restore what only the fallback did.
fn dropped(facts: Facts<'_>, managed: &[String]) -> Vec<String> {
    let is_unwanted = |argument: &&String| {
        let is_the_fallbacks =
            facts.original.is_some() && FOR_FALLBACK.contains(&argument.as_str());
        let is_wanted = facts.next_image.contains(argument)
            || managed.contains(argument)
            || is_original(facts, argument);

        let was_added = facts.booted_image.contains(argument) || is_the_fallbacks;
        was_added && !is_wanted && !facts.old.contains(argument)
    };

    facts.line.iter().filter(is_unwanted).cloned().collect()
}

/// What the image and the fallback need, and `line` lacks.
fn lacking(facts: Facts<'_>, mut line: Vec<String>) -> Vec<String> {
    let present = line.len();

    for argument in facts.next_image {
        if !satisfied(&line, &[], std::slice::from_ref(argument)) {
            line.push(argument.clone());
        }
    }

    if facts.has_boot_fallback && facts.original.is_none() {
        for argument in FOR_FALLBACK {
            // A value that someone has chosen, or has just taken away, is left to them.
            let mut chosen = line.iter().chain(facts.old);
            let is_chosen = chosen.any(|other| key(other) == key(argument));
            if !is_chosen {
                line.push(argument.to_owned());
            }
        }
    }

    line.split_off(present)
}

fn is_original(facts: Facts<'_>, argument: &String) -> bool {
    facts
        .original
        .is_some_and(|original| original.contains(argument))
}

fn key(argument: &str) -> &str {
    argument.split_once('=').map_or(argument, |(key, _)| key)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::kernel_arguments::split;

    /// The lists are: the line, the old and new configs', and the old and new images'.
    fn next_line(lists: [&str; 5], rest: Facts<'_>) -> Option<String> {
        let [line, old, new, booted_image, next_image] = &lists.map(split);
        let arguments = decide(Facts {
            line,
            old,
            new,
            booted_image,
            next_image,
            ..rest
        });

        let next = arguments.edit?.applied_to(line);
        assert!(
            satisfied(&next, old, &arguments.managed),
            "the check after the reboot would fail"
        );

        let again = Facts {
            line: &next,
            old: &arguments.managed,
            new,
            booted_image: next_image,
            next_image,
            is_rebooting: false,
            ..rest
        };
        assert_eq!(decide(again).edit, None, "the next edit would reboot");

        Some(next.join(" "))
    }

    #[test]
    fn an_images_arguments_come_and_go_with_it() {
        let plain = Facts::default();

        assert_eq!(
            next_line(["rw a c", "c", "c", "a", "b"], plain).unwrap(),
            "rw b c"
        );
        assert_eq!(next_line(["rw a", "a", "", "", "a"], plain), None);
        assert_eq!(next_line(["rw a", "", "a", "a", ""], plain), None);
    }

    #[test]
    fn what_a_node_has_lacked_so_far_waits_for_a_reboot_that_comes_anyway() {
        let live = Facts {
            has_boot_fallback: true,
            ..Facts::default()
        };
        let rebooting = Facts {
            is_rebooting: true,
            ..live
        };

        assert_eq!(next_line(["rw", "", "", "a", "a"], live), None);
        assert_eq!(
            next_line(["rw panic=5", "", "", "a", "a"], rebooting).unwrap(),
            "rw panic=5 a rd.emergency=reboot rd.shell=0"
        );
    }

    #[test]
    fn a_restore_keeps_only_what_the_node_had() {
        let original = split("rw own rd.shell=0");
        let restore = Facts {
            original: Some(&original),
            has_boot_fallback: true,
            is_rebooting: true,
            ..Facts::default()
        };

        let line = next_line(
            [
                "rw rd.shell=0 panic=30 image own ours",
                "own ours",
                "",
                "image",
                "",
            ],
            restore,
        );

        assert_eq!(line.unwrap(), "rw rd.shell=0 own");
    }
}
