//! Generates the API's OpenAPI document from the operations' types.

use schemars::SchemaGenerator;
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use super::PREFIX;
use super::files::MEDIA_TYPE;
use crate::operations::files::Restore;
use crate::operations::table::Entry;
use crate::operations::{Error, ErrorKind, Method, Operation, Reach, table};

pub fn document() -> Value {
    let settings = SchemaSettings::draft2020_12()
        .with(|settings| settings.definitions_path = "/components/schemas".into());
    let mut inputs = settings.clone().for_deserialize().into_generator();
    let mut outputs = settings.for_serialize().into_generator();
    let mut paths = json!({});
    for entry in table::of_api() {
        let method = if entry.method.is_get() { "get" } else { "post" };
        paths[format!("/{}", entry.path)][method] = operation(&entry, &mut inputs, &mut outputs);
    }
    let mut schemas = inputs.take_definitions(true);
    schemas.extend(outputs.take_definitions(true));
    json!({
        "openapi": "3.1.0",
        "info": { "title": "vsup controller", "version": vsup_model::VERSION },
        "servers": [{ "url": PREFIX.trim_end_matches('/') }],
        "security": [{ "token": [] }],
        "paths": paths,
        "components": {
            "securitySchemes": { "token": { "type": "http", "scheme": "bearer" } },
            "schemas": schemas,
        },
    })
}

fn operation(entry: &Entry, inputs: &mut SchemaGenerator, outputs: &mut SchemaGenerator) -> Value {
    let mut input = (entry.input_schema)(inputs).to_value();
    let summary = input["description"].as_str().unwrap_or_default().replace('\n', " ");
    let in_json = |schema: Value| json!({ "application/json": { "schema": schema } });
    let as_file = json!({ MEDIA_TYPE: { "schema": { "type": "string", "format": "binary" } } });
    let place = if entry.reach == Reach::WholeFleet { " on the whole fleet" } else { "" };
    let mut operation = json!({
        "operationId": entry.name,
        "description": format!("{summary} Needs the role {}{place}.", entry.role),
        "parameters": take_parameters(entry, &mut input),
    });
    let mut answer = || in_json((entry.output_schema)(outputs).to_value());
    let done = |content| json!({ "200": { "description": "Done", "content": content } });
    operation["responses"] = match entry.method {
        Method::WebSocket => json!({ "101": { "description": "The WebSocket is open" } }),
        Method::Get | Method::Local => done(answer()),
        Method::Post => {
            let is_required = input["required"].as_array().is_some_and(|fields| !fields.is_empty());
            operation["requestBody"] =
                json!({ "required": is_required, "content": in_json(input) });
            done(answer())
        }
        Method::PostFile if entry.name == Restore::NAME => {
            operation["requestBody"] = json!({ "required": true, "content": as_file });
            done(answer())
        }
        Method::PostFile => done(as_file),
    };
    let error = in_json(outputs.subschema_for::<Error>().to_value());
    for (status, meaning) in ErrorKind::ALL.map(ErrorKind::status) {
        operation["responses"][status.to_string()] =
            json!({ "description": meaning, "content": error });
    }
    operation
}

/// Removes from the input's schema the fields that are sent in the URL's path or query, and returns
/// them as OpenAPI parameters.
fn take_parameters(entry: &Entry, input: &mut Value) -> Vec<Value> {
    let is_in_path = |field: &str| entry.path.contains(&format!("{{{field}}}"));
    let mut parameters = Vec::new();
    if let Some(fields) = input.get_mut("properties").and_then(Value::as_object_mut) {
        fields.retain(|name, schema| {
            let place = if is_in_path(name) { "path" } else { "query" };
            let is_parameter = is_in_path(name) || entry.method == Method::Get;
            if is_parameter {
                // An optional field has the type `[T, "null"]`. A URL can omit a parameter but
                // cannot send null, so keep only `T`.
                if let Some([only, _null]) = schema["type"].as_array().map(Vec::as_slice) {
                    schema["type"] = only.clone();
                }
                parameters.push(json!({ "name": name, "in": place, "required": is_in_path(name), "schema": schema }));
            }
            !is_parameter
        });
    }
    if let Some(required) = input.get_mut("required").and_then(Value::as_array_mut) {
        required.retain(|name| !is_in_path(name.as_str().unwrap_or_default()));
    }
    parameters
}
