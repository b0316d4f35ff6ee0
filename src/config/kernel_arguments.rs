//! Kernel command lines, as ordered lists: order and repeats matter to pairs such as `hugepagesz`, `hugepages`.

/// Splits at white space outside double quotes. There are no escapes.
pub fn split(line: &str) -> Vec<String> {
    let mut quoted = false;
    let words = line.split(|c: char| {
        quoted ^= c == '"';
        c.is_ascii_whitespace() && !quoted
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
    let mut left = old.to_vec();
    let added = new
        .iter()
        .filter(|argument| !remove_last(&mut left, argument));
    for argument in old.iter().chain(added) {
        remove_last(&mut kept, argument);
    }
    // Of an argument that is dropped, no copy stays, whoever set it.
    kept.retain(|argument| count(old, argument) <= count(new, argument));
    kept.extend_from_slice(new);
    kept
}

/// Whether `line` is already as [`replace`] would leave it, wherever on it the arguments stand.
pub fn satisfied(line: &[String], old: &[String], new: &[String]) -> bool {
    let mut remaining = line.iter().map(|argument| unquoted(argument));
    let in_order = new
        .iter()
        .all(|wanted| remaining.any(|argument| argument == unquoted(wanted)));

    in_order
        && old.iter().all(|gone| {
            count(old, gone) <= count(new, gone) || count(line, gone) <= count(new, gone)
        })
}

/// Without those that the bootloader and ostree add themselves.
pub fn chosen(line: &[String]) -> Vec<&String> {
    line.iter()
        .filter(|argument| {
            !["ostree=", "BOOT_IMAGE=", "initrd="]
                .iter()
                .any(|start| argument.starts_with(start))
        })
        .collect()
}

fn count(list: &[String], wanted: &str) -> usize {
    list.iter()
        .filter(|other| unquoted(other) == unquoted(wanted))
        .count()
}

fn remove_last(list: &mut Vec<String>, argument: &str) -> bool {
    list.iter()
        .rposition(|other| unquoted(other) == unquoted(argument))
        .map(|index| list.remove(index))
        .is_some()
}

/// The kernel ignores quotes, and bootloaders move them: GRUB turns `a="b c"` into `"a=b c"`.
fn unquoted(argument: &str) -> String {
    argument.replace('"', "")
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
        let (line, ours) = (split("root=/dev/a rw"), split("a=1 b=\"x y\" a=1"));
        let added = replace(&line, &[], &ours);
        assert_eq!(added.join(" "), "root=/dev/a rw a=1 b=\"x y\" a=1");
        assert!(satisfied(&added, &[], &ours) && !satisfied(&added, &ours, &[]));
        assert_eq!(replace(&added, &ours, &[]), line);
    }

    #[test]
    fn what_is_already_there_does_not_double() {
        assert_eq!(
            replace(&split("rw nosmt quiet"), &[], &split("nosmt a")).join(" "),
            "rw quiet nosmt a"
        );
        assert!(satisfied(
            &split("rw \"b=x y\" quiet"),
            &[],
            &split("b=\"x y\"")
        ));
    }

    #[test]
    fn a_dropped_argument_goes_however_often_it_is_there() {
        let (old, line) = (
            split("nosmt"),
            replace(&split("nosmt rw nosmt"), &split("nosmt"), &[]),
        );
        assert!(line == ["rw"] && satisfied(&line, &old, &[]));
    }

    #[test]
    fn order_matters() {
        let (old, new) = (
            split("hugepagesz=1G hugepages=4"),
            split("hugepages=4 hugepagesz=1G"),
        );
        assert!(!satisfied(&old, &old, &new));
        assert_eq!(replace(&old, &old, &new), new);
    }
}
