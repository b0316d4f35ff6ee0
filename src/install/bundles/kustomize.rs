//! The Kustomize base, a component for each optional part, and an overlay to start from.

use serde_json::json;

use super::{Files, dashed, default_shape, extras, in_directory, yaml};
use crate::install::objects;

pub fn files() -> Files {
    let shape = default_shape();
    let base = shape.objects().unwrap();
    let apiserver = shape.part(objects::APISERVER).unwrap();

    let files = [
        ("base/laminate.yaml", yaml(&base)),
        ("base/kustomization.yaml", kustomization(&["laminate.yaml"])),
        ("oc-api/apiserver.yaml", yaml(&apiserver)),
        (
            "oc-api/kustomization.yaml",
            kustomization(&["../base", "apiserver.yaml"]),
        ),
        (
            "example/kustomization.yaml",
            include_str!("../../../templates/kustomize/example.yaml").to_owned(),
        ),
    ];
    let mut files = in_directory("kustomize", files);

    let component = yaml(&[json!({
        "apiVersion": "kustomize.config.k8s.io/v1alpha1",
        "kind": "Component",
        "resources": ["objects.yaml"],
    })]);
    for (name, objects) in extras(&shape) {
        let directory = format!("kustomize/components/{}", dashed(name));
        let own = [
            ("kustomization.yaml", component.clone()),
            ("objects.yaml", yaml(&objects)),
        ];
        files.extend(in_directory(&directory, own));
    }
    files
}

fn kustomization(resources: &[&str]) -> String {
    yaml(&[json!({
        "apiVersion": "kustomize.config.k8s.io/v1beta1",
        "kind": "Kustomization",
        "resources": resources,
    })])
}
