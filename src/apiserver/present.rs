//! The CRDs' objects as OpenShift's servers show theirs.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::discovery::{IMAGE, Resource};
use crate::api::stream::{items, text};

/// What the client's `Accept` header asks for.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Object,
    Table,
    Metadata,
}

impl Form {
    pub fn accepted(header: &str) -> Self {
        match header
            .split(',')
            .find(|choice| !choice.contains("protobuf"))
            .unwrap_or_default()
        {
            choice if choice.contains("as=Table") => Self::Table,
            choice if choice.contains("as=PartialObjectMetadata") => Self::Metadata,
            _ => Self::Object,
        }
    }

    /// `value` is an object, a list of them, or a Status.
    pub fn show(self, resource: &Resource, mut value: Value) -> Value {
        let is_list = value["items"].is_array();
        if value["kind"] == "Status" || !value.is_object() {
            return value;
        } else if self == Self::Table {
            let objects: Vec<&Value> = if is_list {
                items(&value["items"]).collect()
            } else {
                vec![&value]
            };
            let metadata = json!({"resourceVersion": value["metadata"]["resourceVersion"], "continue": if is_list { &value["metadata"]["continue"] } else { &Value::Null }});
            return table(resource, &objects, metadata);
        } else if is_list {
            value["items"] = items(&value["items"])
                .map(|item| self.show(resource, item.clone()))
                .collect();
        }
        let (api_version, kind) = match self {
            Self::Metadata => ("meta.k8s.io/v1".to_owned(), "PartialObjectMetadata"),
            _ => (
                format!("{}/v1", resource.group),
                if resource.kind == "BuildRequest" {
                    "Build"
                } else {
                    resource.kind
                },
            ),
        };
        (value["apiVersion"], value["kind"]) = (
            json!(api_version),
            json!(format!("{kind}{}", if is_list { "List" } else { "" })),
        );
        value["metadata"]
            .as_object_mut()
            .and_then(|metadata| metadata.remove("managedFields"));
        if let (Self::Metadata, Some(fields)) = (self, value.as_object_mut()) {
            fields.retain(|field, _| field != "spec" && field != "status");
        }
        value
    }
}

/// The ImageStreamTags of a stream.
pub fn tags(stream: &Value) -> impl Iterator<Item = Value> {
    items(&stream["status"]["tags"]).filter(|entry| entry["items"][0].is_object()).map(move |entry| {
        let (newest, own) = (&entry["items"][0], &stream["metadata"]);
        let name = format!("{}:{}", text(&own["name"]), text(&entry["tag"]));
        let details = json!({"kind": "DockerImage", "apiVersion": "image.openshift.io/1.0", "Id": "", "Created": newest["created"], "ContainerConfig": {}});
        json!({
            "apiVersion": format!("{IMAGE}/v1"),
            "kind": "ImageStreamTag",
            "metadata": {"name": name, "namespace": own["namespace"], "uid": own["uid"], "resourceVersion": own["resourceVersion"], "creationTimestamp": newest["created"], "labels": own["labels"]},
            "tag": items(&stream["spec"]["tags"]).find(|tag| tag["name"] == entry["tag"]),
            "generation": newest["generation"],
            "lookupPolicy": {"local": false},
            "image": {
                "metadata": {"name": newest["image"], "creationTimestamp": newest["created"]},
                "dockerImageReference": newest["dockerImageReference"],
                "dockerImageMetadata": details,
                "dockerImageMetadataVersion": "1.0",
            },
        })
    })
}

fn table(resource: &Resource, objects: &[&Value], metadata: Value) -> Value {
    let titles: &[&str] = match resource.kind {
        "BuildConfig" => &["Name", "Type", "From", "Latest"],
        "Build" => &["Name", "Type", "From", "Status", "Started", "Duration"],
        "ImageStream" => &["Name", "Image Repository", "Tags", "Updated"],
        _ => &["Name", "Image Reference", "Updated"],
    };
    let column = |title: &&str| json!({"name": title, "type": "string", "format": if *title == "Name" { "name" } else { "" }, "description": "", "priority": 0});
    let row = |object: &&Value| json!({"cells": cells(resource.kind, object), "object": Form::Metadata.show(resource, (*object).clone())});
    let (columns, rows): (Vec<Value>, Vec<Value>) = (
        titles.iter().map(column).collect(),
        objects.iter().map(row).collect(),
    );
    json!({"kind": "Table", "apiVersion": "meta.k8s.io/v1", "metadata": metadata, "columnDefinitions": columns, "rows": rows})
}

fn cells(kind: &str, object: &Value) -> Value {
    let (name, status) = (&object["metadata"]["name"], &object["status"]);
    let ago = |time: &str| {
        time.parse()
            .map(|time| format!("{} ago", crate::api::span::age(time, Timestamp::now())))
            .unwrap_or_default()
    };
    match kind {
        "BuildConfig" => json!([
            name,
            "Docker",
            "Dockerfile",
            status["lastVersion"].as_u64().unwrap_or(0)
        ]),
        "Build" => {
            let reason = status["reason"]
                .as_str()
                .map(|reason| format!(" ({reason})"))
                .unwrap_or_default();
            let duration = status["duration"]
                .as_u64()
                .map(|nanoseconds| format!("{}s", nanoseconds / 1_000_000_000))
                .unwrap_or_default();
            json!([
                name,
                "Docker",
                "Dockerfile",
                format!("{}{reason}", text(&status["phase"])),
                ago(text(&status["startTimestamp"])),
                duration
            ])
        }
        "ImageStream" => {
            let names: Vec<&str> = items(&status["tags"])
                .map(|entry| text(&entry["tag"]))
                .collect();
            let updated = items(&status["tags"])
                .map(|entry| text(&entry["items"][0]["created"]))
                .max()
                .unwrap_or_default();
            json!([
                name,
                text(&status["dockerImageRepository"]),
                crate::api::some_of(&names, 3),
                ago(updated)
            ])
        }
        _ => {
            json!([
                name,
                object["image"]["dockerImageReference"],
                ago(text(&object["metadata"]["creationTimestamp"]))
            ])
        }
    }
}
