//! Kernel command lines, as ordered lists of arguments.
//!
//! Order and repeats matter, as in pairs of `hugepagesz` and `hugepages`. Rendering splits the
//! configs' arguments here, and the daemon works out a node's next command line.

/// Splits at white space outside double quotes. There are no escapes.
pub fn split(line: &str) -> Vec<String> {
    let mut is_quoted = false;
    let words = line.split(|c: char| {
        if c == '"' {
            is_quoted = !is_quoted;
        }
        c.is_ascii_whitespace() && !is_quoted
    });

    words
        .filter(|word| !word.is_empty())
        .map(str::to_owned)
        .collect()
}

/// `line` with one copy of each of `old` taken out, and `new` put at the end.
///
/// What `line` has of `new` beyond that is taken out too, so that an argument that Ignition, the
/// MCO or a person has already set does not double.
pub fn replace(line: &[String], old: &[String], new: &[String]) -> Vec<String> {
    let mut kept = line.to_vec();
    for argument in old {
        remove_last(&mut kept, argument);
    }

    let mut unmatched_old = old.to_vec();
    for argument in new {
        let was_in_old = remove_last(&mut unmatched_old, argument);
        if !was_in_old {
            remove_last(&mut kept, argument);
        }
    }

    // Of an argument that is dropped, no copy stays, whoever set it.
    kept.retain(|argument| !is_dropped(argument, old, new));
    kept.extend_from_slice(new);

    kept
}

/// Whether `line` is already as [`replace`] would leave it, wherever on it the arguments stand.
pub fn satisfied(line: &[String], old: &[String], new: &[String]) -> bool {
    let lingers = |argument: &String| {
        is_dropped(argument, old, new) && count(line, argument) > count(new, argument)
    };

    contains_in_order(line, new) && !old.iter().any(lingers)
}

/// Without those that the bootloader and ostree add themselves.
pub fn chosen(line: &[String]) -> Vec<&String> {
    const AUTOMATIC: [&str; 3] = ["ostree=", "BOOT_IMAGE=", "initrd="];
    let is_automatic = |argument: &str| AUTOMATIC.iter().any(|key| argument.starts_with(key));

    line.iter()
        .filter(|argument| !is_automatic(argument))
        .collect()
}

fn is_dropped(argument: &str, old: &[String], new: &[String]) -> bool {
    count(old, argument) > count(new, argument)
}

fn contains_in_order(line: &[String], wanted: &[String]) -> bool {
    // Each search goes on from where the last one stopped.
    let mut rest = line.iter();

    wanted
        .iter()
        .all(|argument| rest.any(|other| is_same(other, argument)))
}

fn count(list: &[String], argument: &str) -> usize {
    list.iter().filter(|other| is_same(other, argument)).count()
}

/// Says whether there was a copy to remove.
fn remove_last(list: &mut Vec<String>, argument: &str) -> bool {
    let Some(index) = list.iter().rposition(|other| is_same(other, argument)) else {
        return false;
    };
    list.remove(index);

    true
}

/// The kernel ignores quotes, and bootloaders move them: GRUB turns `a="b c"` into `"a=b c"`.
fn is_same(one: &str, other: &str) -> bool {
    one.replace('"', "") == other.replace('"', "")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_hold_an_argument_together() {
        assert_eq!(split(" a=1  b=\"x y\"\tc\n"), ["a=1", "b=\"x y\"", "c"]);
    }

    #[test]
    fn adding_then_removing_leaves_the_line_as_it_was() {
        let line = split("root=/dev/a rw");
        let ours = split("a=1 b=\"x y\" a=1");

        let added = replace(&line, &[], &ours);

        assert_eq!(added.join(" "), "root=/dev/a rw a=1 b=\"x y\" a=1");
        assert!(satisfied(&added, &[], &ours));
        assert!(!satisfied(&added, &ours, &[]));
        assert_eq!(replace(&added, &ours, &[]), line);
    }

    #[test]
    fn what_is_already_there_does_not_double() {
        let line = replace(&split("rw nosmt quiet"), &[], &split("nosmt a"));
        assert_eq!(line.join(" "), "rw quiet nosmt a");

        let requoted = split("rw \"b=x y\" quiet");
        assert!(satisfied(&requoted, &[], &split("b=\"x y\"")));
    }

    #[test]
    fn a_dropped_argument_goes_however_often_it_is_there() {
        let old = split("nosmt");

        let line = replace(&split("nosmt rw nosmt"), &old, &[]);

        assert_eq!(line, ["rw"]);
        assert!(satisfied(&line, &old, &[]));
    }

    #[test]
    fn order_matters() {
        let old = split("hugepagesz=1G hugepages=4");
        let new = split("hugepages=4 hugepagesz=1G");

        assert!(!satisfied(&old, &old, &new));
        assert_eq!(replace(&old, &old, &new), new);
    }
}
