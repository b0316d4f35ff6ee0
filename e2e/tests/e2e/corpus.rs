//! `laminate render` against real MachineConfigs and Butane files, and what Ignition and Butane
//! make of each.
//!
//! The corpus lies beside the checkout, and its README describes the expected results.

use std::fs;
use std::path::Path;

use anyhow::Result;
use laminate_e2e::corpus::{added_live, configs_of_files_and_units, machine_configs_in};
use laminate_e2e::objects::{items, text};
use laminate_e2e::{Run, Sandbox, files_config, tools};
use serde_json::{Value, json};

use crate::assert_has;

const COMPARED_FIELDS: [&str; 7] = [
    "files",
    "links",
    "units",
    "kernelArguments",
    "extensions",
    "kernelType",
    "fips",
];

#[test]
#[cfg_attr(not(has_shared_data), ignore = "needs ../shared/corpus")]
fn every_object_means_what_ignition_says() -> Result<()> {
    let corpus = tools::shared("corpus")?;
    let sandbox = Sandbox::new()?;

    let mut checked = 0;
    for entry in fs::read_dir(corpus.join("expected"))? {
        let path = entry?.path();
        let expected: Value = serde_json::from_slice(&fs::read(&path)?)?;
        let objects = items(&expected["objects"]);

        let source = corpus
            .join("machineconfigs")
            .join(path.file_name().unwrap());
        let yaml = fs::read_to_string(source.with_extension("yaml"))?;
        let documents = match objects.len() {
            1 => vec![yaml.as_str()],
            _ => machine_configs_in(&yaml),
        };

        for (index, object) in objects.iter().enumerate() {
            check_render(&sandbox, &path, documents[index], object)?;
            checked += 1;
        }
    }

    assert_eq!(checked, 164);
    Ok(())
}

#[test]
#[cfg_attr(not(has_shared_data), ignore = "needs ../shared/corpus")]
fn every_butane_file_means_what_butanes_output_means_however_it_is_saved() -> Result<()> {
    let sandbox = Sandbox::new()?;

    let mut checked = 0;
    for entry in fs::read_dir(tools::shared("corpus/butane")?)? {
        let path = entry?.path();
        if path.extension().is_none_or(|extension| extension != "bu") {
            continue;
        }

        let output = read_offline(&path.with_extension("yaml"));
        let output = output.or_else(|_| read_offline(&path.with_extension("ign")))?;
        let expected = meaning(&sandbox, output.as_bytes())?;

        let text = read_offline(&path)?;
        for saved in as_editors_save(&text) {
            assert_eq!(meaning(&sandbox, &saved)?, expected, "{path:?}");
        }

        let mut convert = sandbox.laminate(&["convert", "-"])?;
        let converted = convert.outcome_with(text.as_bytes())?.stdout;
        assert_eq!(
            meaning(&sandbox, converted.as_bytes())?,
            expected,
            "{path:?}"
        );
        checked += 1;
    }

    assert_eq!(checked, 21);
    Ok(())
}

/// A file with a remote source gets that source's address as its contents, so nothing is fetched.
fn read_offline(path: &Path) -> Result<String> {
    let text = fs::read_to_string(path)?.replace(r#"source: "https://"#, r#"source: "data:,"#);

    Ok(text.replace(r#""source":"https://"#, r#""source":"data:,"#))
}

/// All that `render` reports but the warnings, which name lines and fields as they were written.
fn meaning(sandbox: &Sandbox, file: &[u8]) -> Result<Value> {
    let mut render = sandbox.laminate(&["render", "-", "-o", "json"])?;
    let mut report: Value = serde_json::from_str(&render.run_with(file)?)?;

    report["warnings"] = Value::Null;
    Ok(report)
}

fn as_editors_save(text: &str) -> [Vec<u8>; 4] {
    let windows = text.replace('\n', "\r\n");
    let marked = format!("\u{feff}{windows}");
    let powershell = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();

    [text.into(), windows.into(), marked.into(), powershell]
}

#[test]
fn a_pool_selects_its_own_and_workers_configs_from_a_directory() -> Result<()> {
    let sandbox = Sandbox::new()?;
    for (name, role) in [("99-z", "worker"), ("00-a", "infra"), ("50-m", "master")] {
        let own_file = format!("/etc/{role}");
        let config = files_config(name, role, &[("/etc/shared", role), (&own_file, "")]);

        let list = json!({"kind": "List", "items": [config, {"kind": "Pod"}]});
        sandbox.write(&format!("configs/{role}/{name}.json"), list.to_string())?;
    }

    let mut render = sandbox.laminate(&["render", "--pool", "infra", "-o", "json"])?;
    let rendered = render.arg(sandbox.dir().join("configs")).json()?;

    let files = rendered["files"].as_object().unwrap();
    let paths: Vec<&String> = files.keys().collect();
    assert_eq!(paths, ["/etc/infra", "/etc/shared", "/etc/worker"]);

    let infras_hash = tools::command("sha256sum").run_with(b"infra")?;
    assert_has(
        &infras_hash,
        files["/etc/shared"]["sha256"].as_str().unwrap(),
    );
    Ok(())
}

#[test]
#[cfg_attr(not(has_shared_data), ignore = "needs ../shared/corpus")]
fn the_extended_rules_add_fifty_configs_or_more_with_no_reboot() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let configs = configs_of_files_and_units(&sandbox)?;

    let live = added_live(&sandbox, &configs, "Extended")?;

    assert!(live.len() >= 50, "{} of {}", live.len(), configs.len());
    Ok(())
}

/// `expected` is what Ignition made of `document`, and is from the file `origin`.
fn check_render(sandbox: &Sandbox, origin: &Path, document: &str, expected: &Value) -> Result<()> {
    let mut render = sandbox.laminate(&["render", "-", "-o", "json"])?;
    let outcome = render.outcome_with(document.as_bytes())?;
    let complaints = &outcome.stderr;

    if let Some(words) = expected_refusal(document, expected) {
        assert_eq!(outcome.code, Some(1), "{origin:?}");
        assert_has(complaints, words);
        return Ok(());
    }

    assert_eq!(outcome.code, Some(0), "{origin:?}: {complaints}");
    let rendered: Value = serde_json::from_str(&outcome.stdout)?;
    for field in COMPARED_FIELDS {
        assert_eq!(rendered[field], expected[field], "{field} of {origin:?}");
    }
    Ok(())
}

/// Some words of laminate's refusal, if it must refuse. In the first two cases Ignition does not,
/// and the corpus's README lists them as deliberate differences.
fn expected_refusal(document: &str, expected: &Value) -> Option<&'static str> {
    if has_decimal_mode(expected) {
        return Some("is read as a decimal number");
    }
    if document.contains("inline:") {
        return Some("Butane");
    }
    if expected["verdict"] == "invalid" {
        return Some("spec.config.");
    }
    None
}

/// Whether a mode was meant as octal, and written without its leading zero.
fn has_decimal_mode(expected: &Value) -> bool {
    let Some(files) = expected["files"].as_object() else {
        return false;
    };

    let is_misread = |file: &Value| matches!(text(&file["mode"]), "0230" | "0407");
    files.values().any(is_misread)
}
