//! The CRDs' objects as OpenShift's servers show theirs: under its API groups, as the tables that
//! `oc get` prints, and as ImageStreamTags, which have no CRD. `relay` shapes its answers by this.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::discovery::{IMAGE, Resource};
use crate::api::{some_of, span};

/// What the client's `Accept` header asks for.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Object,
    Table,
    Metadata,
}

impl Form {
    pub fn accepted(header: &str) -> Self {
        let choice = header
            .split(',')
            .find(|choice| !choice.contains("protobuf"))
            .unwrap_or_default();

        if choice.contains("as=Table") {
            Self::Table
        } else if choice.contains("as=PartialObjectMetadata") {
            Self::Metadata
        } else {
            Self::Object
        }
    }

    /// `value` is an object, a list of them, or a Status.
    pub fn show(self, resource: &Resource, mut value: Value) -> Value {
        if value["kind"] == "Status" || !value.is_object() {
            return value;
        }
        if self == Self::Table {
            return table(resource, &value);
        }

        let mut kind = self.kind(resource).to_owned();
        if let Some(items) = value["items"].as_array() {
            let shown = items.iter().map(|item| self.show(resource, item.clone()));
            value["items"] = shown.collect();
            kind.push_str("List");
        }
        value["apiVersion"] = json!(self.api_version(resource));
        value["kind"] = json!(kind);

        if let Some(metadata) = value["metadata"].as_object_mut() {
            metadata.remove("managedFields");
        }
        if self == Self::Metadata
            && let Some(fields) = value.as_object_mut()
        {
            fields.retain(|field, _| field != "spec" && field != "status");
        }
        value
    }

    fn api_version(self, resource: &Resource) -> String {
        match self {
            Self::Metadata => "meta.k8s.io/v1".to_owned(),
            _ => format!("{}/v1", resource.group),
        }
    }

    fn kind(self, resource: &Resource) -> &'static str {
        if self == Self::Metadata {
            return "PartialObjectMetadata";
        }

        match resource.kind {
            // A request is answered by the Build that it made.
            "BuildRequest" => "Build",
            kind => kind,
        }
    }
}

/// The ImageStreamTags of a stream: one for each tag that has an image.
pub fn tags(stream: &Value) -> impl Iterator<Item = Value> {
    let histories = stream["status"]["tags"].as_array().into_iter().flatten();
    histories
        .filter(|history| history["items"][0].is_object())
        .map(move |history| image_stream_tag(stream, history))
}

/// `history` is an entry of the stream's `status.tags`.
fn image_stream_tag(stream: &Value, history: &Value) -> Value {
    let metadata = &stream["metadata"];
    let newest = &history["items"][0];
    let name = format!("{}:{}", text(&metadata["name"]), text(&history["tag"]));

    let mut spec_tags = stream["spec"]["tags"].as_array().into_iter().flatten();
    let spec_tag = spec_tags.find(|tag| tag["name"] == history["tag"]);

    json!({
        "apiVersion": format!("{IMAGE}/v1"),
        "kind": "ImageStreamTag",
        "metadata": {
            "name": name,
            "namespace": metadata["namespace"],
            "uid": metadata["uid"],
            "resourceVersion": metadata["resourceVersion"],
            "creationTimestamp": newest["created"],
            "labels": metadata["labels"],
        },
        "tag": spec_tag,
        "generation": newest["generation"],
        "lookupPolicy": {"local": false},
        "image": image(newest),
    })
}

/// The Image that an item of a tag's history names.
fn image(item: &Value) -> Value {
    json!({
        "metadata": {"name": item["image"], "creationTimestamp": item["created"]},
        "dockerImageReference": item["dockerImageReference"],
        "dockerImageMetadata": {
            "kind": "DockerImage",
            "apiVersion": "image.openshift.io/1.0",
            "Id": "",
            "Created": item["created"],
            "ContainerConfig": {},
        },
        "dockerImageMetadataVersion": "1.0",
    })
}

/// `value` is an object or a list of them.
fn table(resource: &Resource, value: &Value) -> Value {
    let mut metadata = json!({
        "resourceVersion": value["metadata"]["resourceVersion"],
        "continue": null,
    });
    let rows: Vec<Value> = match value["items"].as_array() {
        Some(items) => {
            metadata["continue"] = value["metadata"]["continue"].clone();
            items.iter().map(|item| row(resource, item)).collect()
        }
        None => vec![row(resource, value)],
    };

    json!({
        "kind": "Table",
        "apiVersion": "meta.k8s.io/v1",
        "metadata": metadata,
        "columnDefinitions": columns(resource),
        "rows": rows,
    })
}

fn columns(resource: &Resource) -> Vec<Value> {
    let titles: &[&str] = match resource.kind {
        "BuildConfig" => &["Name", "Type", "From", "Latest"],
        "Build" => &["Name", "Type", "From", "Status", "Started", "Duration"],
        "ImageStream" => &["Name", "Image Repository", "Tags", "Updated"],
        _ => &["Name", "Image Reference", "Updated"],
    };
    titles.iter().copied().map(column).collect()
}

fn column(title: &str) -> Value {
    let format = if title == "Name" { "name" } else { "" };
    json!({"name": title, "type": "string", "format": format, "description": "", "priority": 0})
}

/// Its cells are in the order of `columns`.
fn row(resource: &Resource, object: &Value) -> Value {
    let cells = match resource.kind {
        "BuildConfig" => build_config_cells(object),
        "Build" => build_cells(object),
        "ImageStream" => stream_cells(object),
        _ => tag_cells(object),
    };
    json!({"cells": cells, "object": Form::Metadata.show(resource, object.clone())})
}

fn build_config_cells(config: &Value) -> Value {
    let latest = config["status"]["lastVersion"].as_u64().unwrap_or(0);
    json!([config["metadata"]["name"], "Docker", "Dockerfile", latest])
}

fn build_cells(build: &Value) -> Value {
    let name = &build["metadata"]["name"];
    let status = &build["status"];
    let started = ago(text(&status["startTimestamp"]));

    let mut phase = text(&status["phase"]).to_owned();
    if let Some(reason) = status["reason"].as_str() {
        phase += &format!(" ({reason})");
    }

    let duration = match status["duration"].as_u64() {
        Some(nanoseconds) => format!("{}s", nanoseconds / 1_000_000_000),
        None => String::new(),
    };

    json!([name, "Docker", "Dockerfile", phase, started, duration])
}

fn stream_cells(stream: &Value) -> Value {
    let name = &stream["metadata"]["name"];
    let repository = text(&stream["status"]["dockerImageRepository"]);

    let mut tags = Vec::new();
    let mut updated = "";
    for history in stream["status"]["tags"].as_array().into_iter().flatten() {
        tags.push(text(&history["tag"]));
        updated = updated.max(text(&history["items"][0]["created"]));
    }

    json!([name, repository, some_of(&tags, 3), ago(updated)])
}

fn tag_cells(tag: &Value) -> Value {
    let name = &tag["metadata"]["name"];
    let updated = ago(text(&tag["metadata"]["creationTimestamp"]));
    json!([name, tag["image"]["dockerImageReference"], updated])
}

/// Empty unless `timestamp` is one.
fn ago(timestamp: &str) -> String {
    match timestamp.parse() {
        Ok(time) => format!("{} ago", span::age(time, Timestamp::now())),
        Err(_) => String::new(),
    }
}

/// The text of a JSON string that may be null or absent.
fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
