//! What a pool asks for → the Containerfiles of its builds, and the files that they may see.
//!
//! These texts go into the hash of a build's inputs, so a change to one builds every pool again.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use parse_dockerfile::{Dockerfile, Instruction};
use serde_json::json;

use crate::api::image_name::Name;
use crate::api::layered_pool::{LayeredPoolSpec, check_package};
use crate::api::reference::ImageRef;
use crate::config::rendered::{Kind, Rendered};
use crate::config::secrets::Patterns;
use crate::config::trust;
use crate::plan::rollout::node::NodeView;

pub const EMPTY_DOCKERFILE: &str = include_str!("../../../templates/build/custom.Containerfile");
/// What laminate's own BuildConfig says while there are no packages.
pub const NO_PACKAGES: &str = "FROM configs\n";
const EXTENSIONS_MOUNT: &str = "source=/usr/share/rpm-ostree/extensions,target=/run/extensions";
const INSTALL: &str = include_str!("../../../templates/build/install-packages.sh");
const RUN_IF_INSTALLED: &str = r#"if command -v "$0" >/dev/null; then "$0"; fi"#;
/// The name under which a Dockerfile finds the image below.
pub const BELOW: &str = "configs";
/// OpenShift's limit, held everywhere so that a Dockerfile can move.
const MAX_DOCKERFILE_BYTES: usize = 60_000;
const ALWAYS_VISIBLE: [&str; 3] = ["/etc/yum.repos.d", "/etc/dnf", "/etc/pki"];

/// The MCO's names. Any other extension is a package.
const EXTENSIONS: [(&str, &[&str]); 5] = [
    ("ipsec", &["NetworkManager-libreswan", "libreswan"]),
    ("kerberos", &["krb5-workstation", "libkadm5"]),
    ("kernel-devel", &["kernel-devel", "kernel-headers"]),
    ("sandboxed-containers", &["kata-containers"]),
    ("two-node-ha", &["pacemaker", "pcs", "fence-agents-all"]),
];
const DEFAULT_KERNEL: [&str; 5] = [
    "kernel",
    "kernel-core",
    "kernel-modules",
    "kernel-modules-core",
    "kernel-modules-extra",
];
const KERNELS: [(&str, &[&str]); 2] = [
    (
        "realtime",
        &[
            "kernel-rt-core",
            "kernel-rt-modules",
            "kernel-rt-modules-extra",
        ],
    ),
    (
        "64k-pages",
        &[
            "kernel-64k-core",
            "kernel-64k-modules",
            "kernel-64k-modules-core",
            "kernel-64k-modules-extra",
        ],
    ),
];

/// In order. One with a dash before it is to be removed.
pub fn packages(spec: &LayeredPoolSpec, rendered: &Rendered) -> Result<Vec<String>> {
    let mut all = BTreeSet::new();

    for name in &spec.packages {
        check_package(name).context("spec.packages")?;
        all.insert(name.clone());
    }

    for extension in &rendered.extensions {
        let known = EXTENSIONS.iter().find(|(name, _)| name == extension);
        let itself = [extension.as_str()];
        let packages = known.map_or(&itself[..], |(_, packages)| packages);

        all.extend(packages.iter().map(|name| (*name).to_owned()));
    }

    let kernel = KERNELS
        .iter()
        .find(|(name, _)| Some(*name) == rendered.kernel_type.as_deref());
    if let Some((_, packages)) = kernel {
        all.extend(packages.iter().map(|name| (*name).to_owned()));
        all.extend(DEFAULT_KERNEL.map(|name| format!("-{name}")));
    }

    Ok(all.into_iter().collect())
}

/// `None` if there is nothing to install. The names are arguments, and never part of the script.
pub fn packages_dockerfile(
    packages: &[String],
    extensions_image: Option<&str>,
) -> Result<Option<String>> {
    let mut mount = String::new();
    if let Some(image) = extensions_image {
        let image: Name = image
            .parse()
            .context("the setting builds.extensionsImage")?;
        mount = format!("--mount=type=bind,from={image},{EXTENSIONS_MOUNT} ");
    }

    if packages.is_empty() {
        return Ok(None);
    }

    let mut argv = vec!["/bin/sh", "-c", INSTALL, "install-packages"];
    argv.extend(packages.iter().map(String::as_str));

    Ok(Some(format!("FROM {BELOW}\nRUN {mount}{}\n", json!(argv))))
}

/// The user's text as a whole file, or `None` if it has no instruction.
pub fn custom_dockerfile(text: &str) -> Result<Option<String>> {
    ensure!(
        text.len() <= MAX_DOCKERFILE_BYTES,
        "it has {} bytes, and the limit is {MAX_DOCKERFILE_BYTES}; shorten it",
        text.len()
    );

    let whole = with_from(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"));

    // buildah will say what is wrong with it, in the Build's log.
    let Ok(parsed) = parse_dockerfile::parse(&whole) else {
        return Ok(Some(whole));
    };
    ensure!(
        ends_on_below(&parsed),
        "its last stage does not start from {BELOW}, so the pool's base would be lost; write \
         `FROM {BELOW}` there"
    );

    let is_work = |instruction: &Instruction<'_>| {
        !matches!(instruction, Instruction::From(_) | Instruction::Arg(_))
    };
    let does_work = parsed.instructions.iter().any(is_work);

    Ok(does_work.then(|| whole.clone()))
}

/// Bare instructions get a `FROM`. The parser takes no file without, and one inside a heredoc is
/// none.
fn with_from(text: String) -> String {
    let prefixed = format!("FROM {BELOW}\n{text}");
    let has_own = match parse_dockerfile::parse(&prefixed) {
        Ok(parsed) => parsed.stages().len() > 1,
        Err(_) => text.lines().any(is_from),
    };

    if has_own { text } else { prefixed }
}

/// Whether the last stage stands on [`BELOW`], or on an image that only the build can name.
fn ends_on_below(dockerfile: &Dockerfile<'_>) -> bool {
    let mut ours = BTreeSet::from([BELOW.to_owned()]);
    let mut is_on_ours = false;

    for stage in dockerfile.stages() {
        let image = &stage.from.image.value;
        is_on_ours = ours.contains(&image.to_lowercase()) || image.contains('$');

        if let Some((_, name)) = &stage.from.as_
            && is_on_ours
        {
            ours.insert(name.value.to_lowercase());
        }
    }

    is_on_ours
}

fn is_from(line: &str) -> bool {
    line.trim_start().to_uppercase().starts_with("FROM ")
}

/// Adds the stage that gives [`BELOW`] its meaning, after any directives and global arguments.
/// That stage trusts the CA anchors in `visible`, which a package repository may need.
pub fn pinned(dockerfile: &str, below: &ImageRef, visible: &Rendered) -> String {
    let start: usize = dockerfile
        .split_inclusive('\n')
        .take_while(|line| !is_from(line))
        .map(str::len)
        .sum();

    let mut stage = format!("FROM {below} AS {BELOW}\n");
    for store in &trust::STORES {
        if visible.entries.keys().any(|path| store.is_anchor(path)) {
            stage += &format!(
                "RUN {}\n",
                json!(["/bin/sh", "-c", RUN_IF_INSTALLED, store.program])
            );
        }
    }

    format!("{}{stage}{}", &dockerfile[..start], &dockerfile[start..])
}

/// What to build for: the setting, else what the pool's nodes are, else what the cluster's are.
pub fn architectures<'a>(
    spec: &LayeredPoolSpec,
    pool: impl Iterator<Item = &'a NodeView>,
    cluster: impl Iterator<Item = &'a NodeView>,
) -> Vec<String> {
    let mut wanted: BTreeSet<&str> = spec.architectures.iter().map(String::as_str).collect();
    if wanted.is_empty() {
        wanted = pool.filter_map(|node| node.architecture()).collect();
    }
    if wanted.is_empty() {
        wanted = cluster.filter_map(|node| node.architecture()).collect();
    }

    wanted.into_iter().map(str::to_owned).collect()
}

/// The part of a config that builds may see. Never a secret.
pub fn visible(spec: &LayeredPoolSpec, rendered: &Rendered) -> Result<Rendered> {
    let all: Vec<&str> = ALWAYS_VISIBLE
        .into_iter()
        .chain(spec.build_inputs.iter().map(String::as_str))
        .collect();
    let patterns = Patterns::new(&all).context("spec.buildInputs")?;
    let entries = rendered
        .entries
        .iter()
        .filter(|(path, entry)| patterns.matches(path) && !matches!(entry.kind, Kind::Secret(_)));
    Ok(Rendered {
        entries: entries
            .map(|(path, entry)| (path.clone(), entry.clone()))
            .collect(),
        ..Rendered::default()
    })
}

/// The config to append to a build that has seen `visible`. What was appended there is not appended
/// twice.
pub fn on_top(rendered: &Rendered, visible: &Rendered) -> Rendered {
    let mut top = rendered.clone();
    for (_, entry) in top
        .entries
        .iter_mut()
        .filter(|(path, _)| visible.entries.contains_key(*path))
    {
        if let Kind::Appended(bytes) = &mut entry.kind {
            bytes.clear();
        }
    }
    top
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::tests::{file, files, render};

    #[test]
    fn a_dockerfile_may_be_bare_whole_or_empty() {
        let staged = "ARG V=1\nFROM golang AS tool\nRUN make\nFROM configs AS final\nCOPY \
            --from=tool /a /a\n";
        for (text, expected) in [
            (EMPTY_DOCKERFILE, None),
            ("", None),
            ("\u{feff}RUN a\r\n", Some("FROM configs\nRUN a\n")),
            (
                "RUN <<EOF\nFROM x\nEOF\n",
                Some("FROM configs\nRUN <<EOF\nFROM x\nEOF\n"),
            ),
            ("FROM configs\nRNU a", Some("FROM configs\nRNU a")),
            (staged, Some(staged)),
        ] {
            assert_eq!(
                custom_dockerfile(text).unwrap().as_deref(),
                expected,
                "{text:?}"
            );
        }
        assert!(
            custom_dockerfile("FROM fedora\nRUN a")
                .unwrap_err()
                .to_string()
                .contains("FROM configs")
        );
        let pinned = pinned(staged, &ImageRef::numbered(1), &Rendered::default());
        assert!(pinned.starts_with("ARG V=1\nFROM registry.example/os@sha256:"));
    }

    #[test]
    fn a_build_that_sees_an_anchor_trusts_it_before_its_first_step() {
        let with = |path: &str| {
            let rendered = render(&[files("a", json!([file(path, "")]))])
                .unwrap()
                .rendered;
            pinned("FROM configs\nRUN dnf\n", &ImageRef::numbered(1), &rendered)
        };

        assert!(
            with("/etc/pki/ca-trust/source/anchors/a.crt")
                .ends_with("\"update-ca-trust\"]\nFROM configs\nRUN dnf\n")
        );
        assert!(!with("/etc/pki/rpm-gpg/a").contains("update-ca"));
    }

    #[test]
    fn builds_are_for_the_setting_or_else_the_nearest_nodes() {
        let node = |architecture: &str| NodeView {
            labels: [("kubernetes.io/arch".into(), architecture.into())].into(),
            ..NodeView::default()
        };
        let cluster = [node("arm64"), node("arm64"), node("amd64")];
        let default = LayeredPoolSpec::default();
        let chosen = LayeredPoolSpec {
            architectures: vec!["s390x".into()],
            ..default.clone()
        };

        assert_eq!(
            architectures(&default, cluster[..2].iter(), cluster.iter()),
            ["arm64"]
        );
        assert_eq!(
            architectures(&default, [].iter(), cluster.iter()),
            ["amd64", "arm64"]
        );
        assert_eq!(
            architectures(&chosen, cluster.iter(), cluster.iter()),
            ["s390x"]
        );
    }

    #[test]
    fn extensions_and_kernels_become_packages() {
        let rendered = Rendered {
            extensions: ["kerberos".into(), "htop".into()].into(),
            kernel_type: Some("realtime".into()),
            ..Default::default()
        };
        let all = packages(&LayeredPoolSpec::default(), &rendered).unwrap();
        assert!(
            ["htop", "libkadm5", "kernel-rt-core", "-kernel-core"]
                .iter()
                .all(|name| all.contains(&name.to_string()))
        );
        assert!(
            packages(
                &LayeredPoolSpec {
                    packages: vec!["a\"]\nRUN b".into()],
                    ..Default::default()
                },
                &rendered
            )
            .is_err()
        );
    }
}
