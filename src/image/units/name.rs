//! The parts of a systemd unit's name, `prefix@instance.type`, as enabling a unit needs them.

/// The empty string for a template, `None` for a plain unit.
pub fn instance(name: &str) -> Option<&str> {
    let (stem, _) = name.rsplit_once('.')?;
    let (_, instance) = stem.split_once('@')?;

    Some(instance)
}

pub fn is_template(name: &str) -> bool {
    instance(name) == Some("")
}

/// A plain unit's name stays as it is.
pub fn with_instance(name: &str, instance: &str) -> String {
    match (name.split_once('@'), name.rsplit_once('.')) {
        (Some((prefix, _)), Some((_, unit_type))) => format!("{prefix}@{instance}.{unit_type}"),
        _ => name.to_owned(),
    }
}

/// A plain unit's name stays as it is.
pub fn template(name: &str) -> String {
    with_instance(name, "")
}

pub fn unit_type(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name)
}

/// Replaces the specifiers that stand for parts of the unit's name.
pub fn expand_specifiers(value: &str, name: &str) -> String {
    let stem = name.rsplit_once('.').map_or(name, |(stem, _)| stem);
    let prefix = stem.split('@').next().unwrap_or(stem);
    let end_of_prefix = prefix.rsplit('-').next().unwrap_or(prefix);

    value
        .replace("%n", name)
        .replace("%N", stem)
        .replace("%p", prefix)
        .replace("%j", end_of_prefix)
        .replace("%i", instance(name).unwrap_or_default())
}
