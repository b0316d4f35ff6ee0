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

/// An argument in its place in a list.
#[derive(Clone, Copy)]
struct Argument<'a> {
    text: &'a str,
    /// For a count of huge pages: the size that the list last named, which is what it counts.
    page_size: Option<&'a str>,
}

/// `line` with one copy of each of `old` taken out, and `new` put at the end.
///
/// What `line` has of `new` beyond that is taken out too, so that an argument that Ignition, the
/// MCO or a person has already set does not double.
pub fn replace(line: &[String], old: &[String], new: &[String]) -> Vec<String> {
    let (mut kept, old, new) = (read(line), read(old), read(new));
    for argument in &old {
        remove_last(&mut kept, argument);
    }

    let mut unmatched_old = old.clone();
    for argument in &new {
        let was_in_old = remove_last(&mut unmatched_old, argument);
        if !was_in_old {
            remove_last(&mut kept, argument);
        }
    }

    // Of an argument that is dropped, no copy stays, whoever set it.
    let dropped: Vec<&Argument<'_>> = old.iter().filter(|it| is_dropped(it, &old, &new)).collect();
    kept.retain(|argument| !dropped.iter().any(|dropped| argument.is(dropped)));

    // A count whose size has gone to the end with a new count would be taken for another's.
    let sizes: Vec<&str> = kept
        .iter()
        .filter_map(|it| size_named_by(it.text))
        .collect();
    let is_replaced =
        |size: &str| !sizes.contains(&size) && new.iter().any(|it| it.page_size == Some(size));
    kept.retain(|argument| !argument.page_size.is_some_and(is_replaced));

    let all = kept.iter().chain(&new);
    all.map(|argument| argument.text.to_owned()).collect()
}

/// Whether `line` is already as [`replace`] would leave it, wherever on it the arguments stand.
pub fn satisfied(line: &[String], old: &[String], new: &[String]) -> bool {
    let (line, old, new) = (read(line), read(old), read(new));
    let lingers = |argument: &Argument<'_>| {
        let wanted = new
            .iter()
            .filter(|it| it.is(argument) || argument.is(it))
            .count();
        is_dropped(argument, &old, &new) && count(&line, argument) > wanted
    };

    contains_in_order(&line, &new) && !old.iter().any(lingers)
}

/// Without those that the bootloader and ostree add themselves.
pub fn chosen(line: &[String]) -> Vec<&String> {
    // With the last, Ignition would provision the machine again in every boot.
    const AUTOMATIC: [&str; 4] = ["ostree=", "BOOT_IMAGE=", "initrd=", "ignition.firstboot"];
    let is_automatic = |argument: &str| AUTOMATIC.iter().any(|key| argument.starts_with(key));

    line.iter()
        .filter(|argument| !is_automatic(argument))
        .collect()
}

fn read(list: &[String]) -> Vec<Argument<'_>> {
    let mut arguments = Vec::new();
    let mut last_size = None;

    for text in list {
        last_size = size_named_by(text).or(last_size);
        let page_size = last_size.filter(|_| text.starts_with("hugepages="));
        arguments.push(Argument { text, page_size });
    }
    arguments
}

fn size_named_by(argument: &str) -> Option<&str> {
    argument
        .trim_start_matches("default_")
        .strip_prefix("hugepagesz=")
}

fn is_dropped(argument: &Argument<'_>, old: &[Argument<'_>], new: &[Argument<'_>]) -> bool {
    count(old, argument) > count(new, argument)
}

fn contains_in_order(line: &[Argument<'_>], wanted: &[Argument<'_>]) -> bool {
    // Each search goes on from where the last one stopped.
    let mut rest = line.iter();

    wanted
        .iter()
        .all(|argument| rest.any(|other| other.is(argument)))
}

fn count(list: &[Argument<'_>], argument: &Argument<'_>) -> usize {
    list.iter().filter(|other| other.is(argument)).count()
}

/// Says whether there was a copy to remove.
fn remove_last(list: &mut Vec<Argument<'_>>, argument: &Argument<'_>) -> bool {
    let Some(index) = list.iter().rposition(|other| other.is(argument)) else {
        return false;
    };
    list.remove(index);

    true
}

impl Argument<'_> {
    /// A count that is `wanted` with no size is met under any.
    fn is(&self, wanted: &Argument<'_>) -> bool {
        // The kernel ignores quotes, and bootloaders move them: GRUB turns `a="b c"` into `"a=b c"`.
        let has_text = self.text.replace('"', "") == wanted.text.replace('"', "");

        has_text && (wanted.page_size.is_none() || self.page_size == wanted.page_size)
    }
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
    fn a_count_of_huge_pages_goes_with_its_size() {
        let own = split("hugepagesz=2M hugepages=16");
        let ours = split("hugepagesz=1G hugepages=16");

        let both = replace(&own, &[], &ours);
        assert_eq!(both, [own.clone(), ours.clone()].concat());
        assert!(satisfied(&both, &[], &ours));

        assert_eq!(replace(&both, &ours, &[]), own);
        assert!(satisfied(&own, &ours, &[]));

        let more = split("hugepagesz=2M hugepages=32");
        assert_eq!(replace(&own, &[], &more), more);
    }

    #[test]
    fn a_size_or_a_count_alone_leaves_the_nodes_other_half() {
        let with_size = replace(
            &split("default_hugepagesz=1G hugepages=8"),
            &[],
            &split("default_hugepagesz=1G"),
        );
        assert_eq!(with_size.join(" "), "hugepages=8 default_hugepagesz=1G");

        let (old, new) = (split("hugepagesz=1G hugepages=16"), split("hugepages=16"));
        let line = replace(
            &[split("default_hugepagesz=1G"), old.clone()].concat(),
            &old,
            &new,
        );
        assert!(satisfied(&line, &old, &new), "{line:?}");
    }

    #[test]
    fn order_matters() {
        let old = split("hugepagesz=1G hugepages=4");
        let new = split("hugepages=4 hugepagesz=1G");

        assert!(!satisfied(&old, &old, &new));
        assert_eq!(replace(&old, &old, &new), new);
    }
}
