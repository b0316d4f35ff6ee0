use std::fs;

use anyhow::Result;
use laminate_e2e::{Run, Sandbox, tools};
use serde_json::{Value, json};

use crate::assert_has;

/// What the corpus's README lists as differing from Ignition, by a word of the refusal.
fn deliberate_refusal(object: &Value, text: &str) -> Option<&'static str> {
    let mut modes = object["files"]
        .as_object()
        .into_iter()
        .flatten()
        .map(|(_, file)| &file["mode"]);
    modes
        .any(|mode| mode == "0230" || mode == "0407")
        .then_some("is read as a decimal number")
        .or(text.contains("inline:").then_some("Butane"))
}

#[test]
fn every_object_means_what_ignition_says() -> Result<()> {
    let Some(corpus) = tools::shared("corpus") else {
        return Ok(());
    };
    let (sandbox, mut checked) = (Sandbox::new()?, 0);
    for entry in fs::read_dir(corpus.join("expected"))? {
        let path = entry?.path();
        let expected: Value = serde_json::from_slice(&fs::read(&path)?)?;
        let text = fs::read_to_string(
            corpus
                .join("machineconfigs")
                .join(path.with_extension("yaml").file_name().unwrap()),
        )?;
        let documents: Vec<&str> = text
            .split("\n---")
            .filter(|document| {
                document
                    .lines()
                    .any(|line| line.trim_end() == "kind: MachineConfig")
            })
            .collect();
        let objects = expected["objects"].as_array().unwrap();
        for (index, object) in objects.iter().enumerate() {
            let document = if objects.len() == 1 {
                &text
            } else {
                documents[index]
            };
            let outcome = sandbox
                .laminate(&["render", "-", "-o", "json"])?
                .outcome_with(document.as_bytes())?;
            checked += 1;
            if let Some(words) = deliberate_refusal(object, document)
                .or((object["verdict"] == "invalid").then_some("spec.config."))
            {
                assert_eq!(outcome.code, Some(1), "{path:?}");
                assert_has(&outcome.stderr, words);
                continue;
            }
            let rendered: Value =
                serde_json::from_str(&outcome.stdout).unwrap_or(json!(outcome.stderr));
            for field in [
                "files",
                "links",
                "units",
                "kernelArguments",
                "extensions",
                "kernelType",
                "fips",
            ] {
                assert_eq!(
                    rendered[field], object[field],
                    "{field} of {path:?}: {}",
                    outcome.stderr
                );
            }
        }
    }
    assert_eq!(checked, 164);
    Ok(())
}

#[test]
fn a_pool_selects_its_own_and_workers_configs_from_a_directory() -> Result<()> {
    let sandbox = Sandbox::new()?;
    for (name, role) in [("99-z", "worker"), ("00-a", "infra"), ("50-m", "master")] {
        let config = laminate_e2e::files_config(
            name,
            role,
            &[("/etc/shared", role), (&format!("/etc/{role}"), "")],
        );
        sandbox.write(
            &format!("configs/{role}/{name}.json"),
            json!({"kind": "List", "items": [config, {"kind": "Pod"}]}).to_string(),
        )?;
    }
    let rendered = sandbox
        .laminate(&["render", "--pool", "infra", "-o", "json"])?
        .arg(sandbox.dir().join("configs"))
        .json()?;
    assert_eq!(
        rendered["files"]
            .as_object()
            .unwrap()
            .keys()
            .collect::<Vec<_>>(),
        ["/etc/infra", "/etc/shared", "/etc/worker"]
    );
    assert_has(
        &tools::command("sha256sum").run_with(b"infra")?,
        rendered["files"]["/etc/shared"]["sha256"].as_str().unwrap(),
    );
    Ok(())
}
