//! The OpenAPI document, which is derived from the types that the routes read and write.

use schemars::SchemaGenerator;
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use super::error::ErrorBody;
use super::route::Route;

/// A type's schema depends on its direction: a field that may be left out of a request is always in a reply.
struct Schemas {
    requests: SchemaGenerator,
    replies: SchemaGenerator,
}

impl Schemas {
    fn new() -> Self {
        let mut settings = SchemaSettings::draft2020_12();
        settings.definitions_path = "/components/schemas".into();
        Self {
            requests: settings.clone().for_deserialize().into_generator(),
            replies: settings.for_serialize().into_generator(),
        }
    }

    fn operation(&mut self, route: &Route) -> Value {
        let mut success = json!({"description": "Success"});
        if let Some(reply) = route.reply {
            success["content"]["application/json"]["schema"] = reply(&mut self.replies).into();
        }
        if let Some((media_type, event)) = route.event {
            success["content"][media_type]["schema"] = event(&mut self.replies).into();
            success["description"] =
                "The schema of a stream is that of each line, or each event's data".into();
        }
        let error = self.replies.subschema_for::<ErrorBody>();
        let failure = json!({
            "description": "An error, in the dialect's own shape",
            "content": {"application/json": {"schema": error}},
        });
        let mut operation = json!({
            "summary": route.summary,
            "responses": {"200": success, "default": failure},
        });
        if let Some((_, parameter)) = route.path.split_once('{') {
            let name = parameter.trim_matches(['*', '}']);
            operation["parameters"] = json!([{"name": name, "in": "path", "required": true, "schema": {"type": "string"}}]);
        }
        if let Some(body) = route.body {
            let content = json!({"application/json": {"schema": body(&mut self.requests)}});
            operation["requestBody"] = json!({"required": true, "content": content});
        }
        operation
    }
}

pub fn document(routes: &[Route], root_path: &str) -> Value {
    let mut schemas = Schemas::new();
    let mut paths = json!({});
    for route in routes {
        let method = if route.body.is_some() { "post" } else { "get" };
        // The router marks a parameter that may hold slashes with a star.
        paths[route.path.replace("{*", "{")][method] = schemas.operation(route);
    }
    // No type is both in a request and in a reply, and no two share a name.
    let mut definitions = schemas.requests.take_definitions(true);
    definitions.append(&mut schemas.replies.take_definitions(true));
    let base = if root_path.is_empty() { "/" } else { root_path };
    json!({
        "openapi": "3.1.0",
        "info": {"title": "tapetum", "version": env!("CARGO_PKG_VERSION")},
        "servers": [{"url": base}],
        "paths": paths,
        "components": {
            "schemas": definitions,
            "securitySchemes": {
                "key": {"type": "http", "scheme": "bearer"},
                "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            },
        },
        "security": [{}, {"key": []}, {"x-api-key": []}],
    })
}
