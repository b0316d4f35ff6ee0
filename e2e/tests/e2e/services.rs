//! The main story on Quay, ECR, Harbor and zot, each as `quirks` imitates it.

use anyhow::Result;
use laminate_e2e::objects::{login_secret, text};
use laminate_e2e::quirks::{PULL_LOGIN, PUSH_LOGIN, Quirks, Service};
use laminate_e2e::{Lab, Run, story, wait_until};
use serde_json::{Value, json};

use crate::{assert_has, doctor_says};

fn settings(quirks: &Quirks) -> Value {
    let repository = format!("{}/laminate", quirks.host);

    json!({"registry": {"repository": repository, "pushSecret": "push", "pullSecret": "pull"}})
}

/// The lab has the logins, and does not use the service yet.
fn start(service: Service) -> Result<(Lab, Quirks)> {
    let lab = Lab::with_nodes(1)?;
    let quirks = Quirks::start(&lab.registry, service)?;

    set_login(&lab, &quirks, "push", PUSH_LOGIN)?;
    set_login(&lab, &quirks, "pull", PULL_LOGIN)?;
    Ok((lab, quirks))
}

fn set_login(lab: &Lab, quirks: &Quirks, secret: &str, login: &str) -> Result<()> {
    lab.api
        .apply("secrets", &login_secret(secret, &quirks.host, login))?;
    Ok(())
}

fn tell_story(lab: &Lab, quirks: &Quirks) -> Result<()> {
    lab.change_settings(&settings(quirks))?;
    story::tell(lab, &|_| {})?;

    assert!(
        lab.annotation("node-1", "mco/currentImage")?
            .starts_with(&quirks.host)
    );
    Ok(())
}

fn resume(lab: &Lab) -> Result<()> {
    lab.laminate(&["resume", "worker"]).run()?;
    lab.settle("worker")
}

#[test]
fn on_quay_builds_start_no_label_expires_an_image_and_retention_deletes() -> Result<()> {
    let (lab, quirks) = start(Service::Quay)?;
    let base = &lab.base.reference;
    let labels = [
        "--label=quay.expires-after=1d",
        "--label=quay.immutable=true",
    ];
    lab.registry
        .crane(&["mutate", base, "--tag", base])
        .args(labels)
        .run()?;

    tell_story(&lab, &quirks)?;

    let image_of =
        |revision: &Value| text(&revision["image"]).replace(&quirks.host, &lab.registry.host);
    let history = lab.history()?;
    for revision in &history {
        let config = lab.registry.crane(&["config", &image_of(revision)]).run()?;
        assert!(!config.contains("quay."), "{config}");
    }

    resume(&lab)?;
    lab.configure(json!({"retention": {"revisions": 1}}))?;
    let first = image_of(&history[3]);
    wait_until("the first image to go", || {
        Ok(lab.registry.crane(&["manifest", &first]).run().is_err())
    })?;

    a_wrong_pull_secret_is_found(&lab, &quirks)
}

fn a_wrong_pull_secret_is_found(lab: &Lab, quirks: &Quirks) -> Result<()> {
    doctor_says(lab, "repositories of worker", "nodes may pull")?;

    set_login(lab, quirks, "pull", "d3Jvbmc6d3Jvbmc=")?;
    assert_has(&lab.laminate(&["install"]).refusal()?, "with --pull-secret");

    lab.api.apply(
        "secrets",
        &login_secret("pull", "other.example", PULL_LOGIN),
    )?;
    let finding = doctor_says(lab, "repositories of worker", "with the nodes' Secret pull")?;
    assert_eq!(finding["ok"], false);
    Ok(())
}

#[test]
fn on_ecr_missing_repositories_are_named_and_builds_need_no_cache() -> Result<()> {
    let (lab, quirks) = start(Service::Ecr)?;
    let refusal = lab.change_settings(&settings(&quirks)).unwrap_err();
    assert_has(&refusal.to_string(), "laminate-bases");
    assert_has(&refusal.to_string(), "create the repository");

    quirks.exempt_from_immutability(&["latest", "good", "from", "buil*", "*.sig"]);
    for name in [
        "laminate-bases",
        "worker-rendered-config",
        "worker-mco-content",
        "worker-mco-content-custom",
    ] {
        quirks.create_repository(&format!("laminate/{name}"));
    }
    tell_story(&lab, &quirks)?;

    let finding = doctor_says(&lab, "repository laminate-cache", "no layer cache")?;
    assert_eq!(finding["warning"], true);

    lab.api
        .create("machineconfigpools", &laminate_e2e::objects::pool("infra"))?;
    let doctor = lab.laminate(&["doctor", "infra"]).outcome()?;
    assert_has(&doctor.stdout, "laminate/infra-rendered-config");
    assert_ne!(doctor.code, Some(0));
    Ok(())
}

#[test]
fn on_harbor_edits_need_no_mutable_tag_and_a_second_build_names_its_own() -> Result<()> {
    let (lab, quirks) = start(Service::Harbor)?;

    tell_story(&lab, &quirks)?;
    lab.expect("ConfigWarnings", "does not move")?;

    resume(&lab)?;
    lab.set_dockerfile("RUN echo second > /usr/share/greeting")?;
    lab.expect("ImageBuildDegraded", "buil*")?;

    quirks.exempt_from_immutability(&["from", "buil*"]);
    wait_until("the second build", || {
        Ok(lab.nodes()[0].text("/usr/share/greeting").as_deref() == Some("second\n"))
    })
}

#[test]
fn on_zot_a_base_in_dockers_format_gets_its_cure() -> Result<()> {
    let (lab, quirks) = start(Service::Zot)?;
    tell_story(&lab, &quirks)?;
    lab.set_dockerfile("")?;
    resume(&lab)?;

    let converted = lab.registry.reference("os/docker:1");
    let mut skopeo = lab.sandbox.command("skopeo");
    skopeo.args([
        "copy",
        "--src-tls-verify=false",
        "--dest-tls-verify=false",
        "--format=v2s2",
    ]);
    skopeo.args([&lab.base.reference, &converted].map(|name| format!("docker://{name}")));
    skopeo.run()?;
    lab.configure(json!({"baseImage": converted}))?;

    lab.expect("ImageBuildDegraded", "docker2s2")?;
    Ok(())
}
