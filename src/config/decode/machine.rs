//! Decodes the fields of a MachineConfig's spec that stand beside its Ignition config.

use crate::api::clip;
use crate::api::layered_pool::check_package;
use crate::config::fields::Fields;
use crate::config::kernel_arguments;

/// x86's limit for the whole command line is 2,048 bytes, and others have less.
const MAX_ARGUMENT_BYTES: usize = 2048;

#[derive(Debug, Default)]
pub struct Machine {
    /// As written: an entry may hold several arguments.
    pub kernel_arguments: Vec<String>,
    pub extensions: Vec<String>,
    pub kernel_type: Option<String>,
    pub fips: Option<bool>,
    pub os_image_url: Option<String>,
}

pub fn machine(spec: &mut Fields<'_>) -> Machine {
    let machine = Machine {
        kernel_arguments: arguments(spec),
        extensions: extensions(spec),
        kernel_type: kernel_type(spec),
        fips: fips(spec),
        os_image_url: spec
            .non_empty("osImageURL")
            .map(|url| url.trim().to_owned()),
    };

    spec.warn_if_given(
        &["baseOSExtensionsContainerImage"],
        "not used; name that image in the setting builds.extensionsImage",
    );

    machine
}

fn arguments(spec: &mut Fields<'_>) -> Vec<String> {
    let mut entries = Vec::new();
    for entry in spec.texts("kernelArguments") {
        if let Some(problem) = argument_problem(entry) {
            let shown = clip(entry, 200);
            spec.refuse("kernelArguments", format!("{shown:?} {problem}"));
        }
        entries.push(entry.to_owned());
    }

    entries
}

fn argument_problem(entry: &str) -> Option<&'static str> {
    let arguments = kernel_arguments::split(entry);
    let any = |is_bad: fn(&str) -> bool| arguments.iter().any(|argument| is_bad(argument));

    if entry.matches('"').count() % 2 == 1 {
        Some("has a quote that is never closed; close it")
    } else if any(|argument| argument.contains(char::is_control)) {
        Some("holds a control character; remove it")
    } else if any(|argument| argument.len() > MAX_ARGUMENT_BYTES) {
        Some("is longer than the limit of 2048 bytes; shorten it")
    } else if any(|argument| argument.starts_with("ostree=")) {
        Some("sets ostree=, which selects the deployment to boot; remove it")
    } else {
        None
    }
}

fn extensions(spec: &mut Fields<'_>) -> Vec<String> {
    let mut names = Vec::new();
    for name in spec.texts("extensions") {
        spec.check("extensions", check_package(name));
        names.push(name.to_owned());
    }

    names
}

fn kernel_type(spec: &mut Fields<'_>) -> Option<String> {
    let kernel = spec.text("kernelType")?;

    if !matches!(kernel, "" | "default" | "realtime" | "64k-pages") {
        let problem = format!("{kernel:?} is unknown; use default, realtime or 64k-pages");
        spec.refuse("kernelType", problem);
    }

    Some(kernel.to_owned())
}

fn fips(spec: &mut Fields<'_>) -> Option<bool> {
    let fips = spec.flag("fips");
    if fips == Some(true) {
        spec.warn(
            "fips",
            "FIPS mode is chosen when a machine is installed; a node without it refuses this image",
        );
    }

    fips
}
