//! Reads a schema of any draft into rules, and resolves its references.

use std::collections::HashMap;
use std::rc::Rc;

use referencing::{Draft, Registry, Resolver, Retrieve, Uri};
use serde_json::{Value, json};

use super::fault::{Cause, Fault, Place};
use super::formats;
use super::numbers::{Bound, FIRST_INEXACT, Step};
use super::pattern::Pattern;
use super::rules::{Kind, Properties, Rule, RuleId, Rules, Steps};

const ROOT_URI: &str = "json-schema:///";
/// This key marks what stands in for another document.
const NOT_FETCHED: &str = "x-not-fetched";
const OTHER_DOCUMENT: &str = "this is in another document, and none is fetched";
/// Keys are compared and hashed often, and the budget counts each time as one step.
const MAX_KEY_BYTES: usize = 4096;
const TYPES: [&str; 7] = [
    "object", "array", "string", "number", "integer", "boolean", "null",
];

/// Keywords that give a rule. They are read under every draft, since an author who writes one means
/// it. All others are annotations, or are read together with one of these.
const KEYWORDS: [&str; 42] = [
    "$ref",
    "$dynamicRef",
    "$recursiveRef",
    "allOf",
    "anyOf",
    "oneOf",
    "not",
    "if",
    "type",
    "const",
    "enum",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
    "minLength",
    "maxLength",
    "pattern",
    "format",
    "minItems",
    "maxItems",
    "items",
    "prefixItems",
    "contains",
    "uniqueItems",
    "minProperties",
    "maxProperties",
    "properties",
    "patternProperties",
    "additionalProperties",
    "required",
    "propertyNames",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "discriminator",
    "extends",
    "disallow",
    "divisibleBy",
    "unevaluatedItems",
    "unevaluatedProperties",
];

type Read<T> = Result<T, Fault>;

struct NoFetching;

impl Retrieve for NoFetching {
    fn retrieve(&self, _: &Uri<String>) -> Result<Value, Box<dyn std::error::Error + Send + Sync>> {
        Ok(json!({NOT_FETCHED: true}))
    }
}

pub struct Document {
    draft: Draft,
    registry: Registry,
    uri: String,
}

impl Document {
    pub fn new(schema: &Value) -> Result<Self, String> {
        let draft = Draft::Draft202012
            .detect(schema)
            .unwrap_or(Draft::Draft202012);
        Self::of_draft(schema.clone(), draft)
    }

    fn of_draft(mut contents: Value, draft: Draft) -> Result<Self, String> {
        if let Some(keywords) = contents.as_object_mut() {
            // The registry would want to fetch a metaschema that it does not know.
            keywords.shift_remove("$schema");
        }
        let resource = draft.create_resource(contents);
        let uri = resource.id().unwrap_or(ROOT_URI).to_owned();
        let options = Registry::options().draft(draft).retriever(NoFetching);
        let bad_reference = |error| format!("a `$ref` or an `$id` cannot be resolved: {error}");
        let registry = options
            .build([(uri.as_str(), resource)])
            .map_err(bad_reference)?;
        let resolver = registry.try_resolver(&uri).map_err(bad_reference)?;
        resolver.lookup("#").map_err(bad_reference)?;
        Ok(Self {
            draft,
            registry,
            uri,
        })
    }

    fn root(&self) -> (&Value, Resolver<'_>) {
        let resolver = self.registry.try_resolver(&self.uri);
        let root = resolver.and_then(|resolver| resolver.lookup("#"));
        let (schema, resolver, _) = root.expect("`new` has found the root").into_inner();
        (schema, resolver)
    }

    pub fn explain(&self, fault: &Fault) -> String {
        format!(
            "at {}, {}",
            fault.place.pointer(self.root().0),
            fault.problem
        )
    }

    /// Returns a document that lacks the keyword in which a fault lies, or is nearer to that, and
    /// allows all that this one does. Returns `None` if the fault lies in no keyword.
    pub fn without(&self, fault: &Fault) -> Option<Self> {
        let (root, _) = self.root();
        let path = fault.place.path(root)?;
        let (path, keyword) = first_negation(&path).unwrap_or((&path, fault.place.keyword));
        let mut schema = root.clone();
        let holder = schema.pointer_mut(path)?.as_object_mut()?;
        let removed = holder.shift_remove(keyword)?;
        if keyword == "oneOf" {
            holder.entry("anyOf").or_insert(removed);
        }
        Self::of_draft(schema, self.draft).ok()
    }

    pub fn read(&self, steps: &Steps) -> Read<Rules> {
        let mut reader = Reader {
            draft: self.draft,
            rules: Rules::new(steps.clone()),
            ids: HashMap::new(),
            pending: Vec::new(),
            patterns: HashMap::new(),
        };
        let (root, resolver) = self.root();
        reader.queue(root, resolver);
        while let Some((id, source)) = reader.pending.pop() {
            let rule = reader.schema(&source)?;
            reader.rules.replace(id, rule);
        }
        reader.rules.check_keys(MAX_KEY_BYTES)?;
        Ok(reader.rules)
    }
}

/// Finds the first keyword on a JSON pointer under which a looser schema may allow fewer values.
/// Returns the pointer of its schema, and its name.
fn first_negation(path: &str) -> Option<(&str, &str)> {
    const NEGATIONS: [&str; 3] = ["not", "if", "oneOf"];
    const MAPS: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];
    let mut start = 0;
    let mut is_name = false;
    for step in path.split('/').skip(1) {
        if !is_name && NEGATIONS.contains(&step) {
            return Some((&path[..start], step));
        }
        is_name = !is_name && MAPS.contains(&step);
        start += 1 + step.len();
    }
    None
}

/// A schema, with the resolver that applies inside it.
struct Source<'a> {
    schema: &'a Value,
    resolver: Resolver<'a>,
}

/// One keyword of a schema.
#[derive(Clone, Copy)]
struct Keyword<'a, 's> {
    source: &'s Source<'a>,
    name: &'static str,
    value: &'a Value,
}

impl<'a> Source<'a> {
    fn keyword(&self, name: &'static str) -> Option<Keyword<'a, '_>> {
        let value = self.schema.get(name)?;
        Some(Keyword {
            source: self,
            name,
            value,
        })
    }

    fn has_any(&self, names: &[&str]) -> bool {
        names.iter().any(|name| self.schema.get(name).is_some())
    }
}

impl<'a> Keyword<'a, '_> {
    fn place(self) -> Place {
        Place::new(self.source.schema, self.name)
    }

    fn must_be(self, what: &str) -> Fault {
        let problem = format!("`{}` must be {what}", self.name);
        Fault::new(Cause::Impossible, self.place(), problem)
    }

    fn text(self) -> Read<&'a str> {
        self.value.as_str().ok_or_else(|| self.must_be("a string"))
    }

    fn list(self) -> Read<&'a Vec<Value>> {
        self.value.as_array().ok_or_else(|| self.must_be("a list"))
    }

    fn entries(self) -> Read<&'a serde_json::Map<String, Value>> {
        self.value
            .as_object()
            .ok_or_else(|| self.must_be("an object"))
    }

    /// A huge count becomes the largest one.
    fn count(self) -> Read<usize> {
        match self.value.as_f64() {
            Some(count) if count >= 0.0 && count.fract() == 0.0 => Ok(count as usize),
            _ => Err(self.must_be("a whole number, at least 0")),
        }
    }

    fn keys(self, list: &Value) -> Read<Rule> {
        let keys = serde_json::from_value(list.clone());
        Ok(Rule::Required(
            keys.map_err(|_| self.must_be("a list of strings"))?,
        ))
    }

    fn types(self) -> Read<Rule> {
        let names = match self.value {
            Value::Array(names) => names.as_slice(),
            name => std::slice::from_ref(name),
        };
        let known = |name: &Value| TYPES.into_iter().find(|known| name == known);
        let names: Option<_> = names.iter().map(known).collect();
        let wanted = || format!("one of {}, or a list of them", TYPES.join(", "));
        Ok(Rule::Types(names.ok_or_else(|| self.must_be(&wanted()))?))
    }

    fn bound(self) -> Read<Rule> {
        let is_upper = self.name.ends_with("aximum");
        let flag = if is_upper {
            "exclusiveMaximum"
        } else {
            "exclusiveMinimum"
        };
        let limit = self
            .value
            .as_number()
            .ok_or_else(|| self.must_be("a number"))?;
        Ok(Rule::Bound(Bound {
            limit: limit.clone(),
            is_upper,
            // In draft 4, the keyword is a flag on the inclusive bound.
            is_exclusive: self.name == flag || self.source.schema[flag] == true,
        }))
    }
}

struct Reader<'a> {
    draft: Draft,
    rules: Rules,
    /// The rule of each schema, by the schema's address.
    ids: HashMap<*const Value, RuleId>,
    /// Schemas that have an id, but are yet to be read.
    pending: Vec<(RuleId, Source<'a>)>,
    patterns: HashMap<String, Rc<Pattern>>,
}

impl<'a> Reader<'a> {
    fn queue(&mut self, schema: &'a Value, resolver: Resolver<'a>) -> RuleId {
        *self.ids.entry(schema).or_insert_with(|| {
            let id = self
                .rules
                .add(Rule::All(Vec::new()), Place::new(schema, ""));
            self.pending.push((id, Source { schema, resolver }));
            id
        })
    }

    /// Queues a schema inside a keyword. Its `$id` may change what its references mean.
    fn inner(&mut self, keyword: Keyword<'a, '_>, schema: &'a Value) -> RuleId {
        let outer = &keyword.source.resolver;
        let resolver = outer.in_subresource(self.draft.create_resource_ref(schema));
        self.queue(schema, resolver.unwrap_or_else(|_| outer.clone()))
    }

    fn only(&mut self, keyword: Keyword<'a, '_>) -> RuleId {
        self.inner(keyword, keyword.value)
    }

    fn each(&mut self, keyword: Keyword<'a, '_>) -> Read<Vec<RuleId>> {
        let schemas = keyword.list()?.iter();
        Ok(schemas.map(|schema| self.inner(keyword, schema)).collect())
    }

    fn add(&mut self, keyword: Keyword, rule: Rule) -> RuleId {
        self.rules.add(rule, keyword.place())
    }

    fn schema(&mut self, source: &Source<'a>) -> Read<Rule> {
        let place = Place::new(source.schema, "");
        let members = match source.schema {
            Value::Bool(true) => return Ok(Rule::All(Vec::new())),
            Value::Bool(false) => return Ok(Rule::Any(Vec::new())),
            Value::Object(members) if members.contains_key(NOT_FETCHED) => {
                return Ok(Rule::Unenforceable(OTHER_DOCUMENT));
            }
            Value::Object(members) => members,
            _ => {
                let problem = "a schema must be an object or a boolean";
                return Err(Fault::new(Cause::Impossible, place, problem));
            }
        };
        let known = |name: &String| KEYWORDS.into_iter().find(|known| known == name);
        let names = members.keys().filter_map(known);
        let mut keywords: Vec<_> = names.filter_map(|name| source.keyword(name)).collect();
        // The type rules out most values at once, and each choice multiplies the work after it.
        keywords.sort_by_key(|keyword| match keyword.name {
            "type" => 0,
            "anyOf" | "oneOf" | "if" => 2,
            "dependencies" | "dependentRequired" | "dependentSchemas" => 2,
            _ => 1,
        });

        let mut parts = Vec::new();
        // Strictly, `properties` alone would allow a number too, which nobody who lists them means.
        if source.has_any(&["properties"]) && !source.has_any(&["type", "enum", "const"]) {
            let object = self.rules.add(Rule::Types(vec!["object"]), place);
            parts.push(self.rules.add(Rule::Advisory(object), place));
        }
        // Up to draft 7, validators ignore what stands beside a `$ref`.
        let only_refers = self.draft <= Draft::Draft7 && source.has_any(&["$ref"]);
        for keyword in keywords {
            let Some(mut id) = self.keyword(keyword)? else {
                continue;
            };
            if !self.is_always_checked(keyword.name) || (only_refers && keyword.name != "$ref") {
                id = self.add(keyword, Rule::Advisory(id));
            }
            parts.push(id);
        }

        let mut rule = Rule::All(parts);
        for (name, kind) in [
            ("unevaluatedItems", Kind::Array),
            ("unevaluatedProperties", Kind::Object),
        ] {
            if let Some(keyword) = source.keyword(name) {
                let evaluated = self.rules.add(rule, place);
                let rest = self.only(keyword);
                rule = Rule::Unevaluated {
                    kind,
                    evaluated,
                    rest,
                };
            }
        }
        Ok(rule)
    }

    fn is_always_checked(&self, name: &str) -> bool {
        match name {
            "format" => false,
            "dependencies" => self.draft <= Draft::Draft7,
            "prefixItems" => self.draft == Draft::Draft202012,
            _ => self.draft.is_known_keyword(name),
        }
    }

    /// Returns `None` if the keyword asks for nothing, or is read with another.
    fn keyword(&mut self, keyword: Keyword<'a, '_>) -> Read<Option<RuleId>> {
        let source = keyword.source;
        let at_least = |kind| Ok(Rule::Size(kind, keyword.count()?..=usize::MAX));
        let at_most = |kind| Ok(Rule::Size(kind, 0..=keyword.count()?));
        let rule = match keyword.name {
            "$ref" => return self.reference(keyword).map(Some),
            "allOf" => Rule::All(self.each(keyword)?),
            "anyOf" => Rule::Any(self.each(keyword)?),
            "oneOf" => Rule::One(self.each(keyword)?),
            "not" => Rule::Not(self.only(keyword)),
            "if" if source.has_any(&["then", "else"]) => self.condition(keyword),
            "type" => keyword.types()?,
            "const" => self.choices(keyword, std::slice::from_ref(keyword.value)),
            "enum" => self.choices(keyword, keyword.list()?),
            "exclusiveMinimum" | "exclusiveMaximum" if keyword.value.is_boolean() => {
                return Ok(None);
            }
            "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" => keyword.bound()?,
            "multipleOf" | "divisibleBy" => match keyword.value.as_number().and_then(Step::new) {
                Some(step) => Rule::MultipleOf(step),
                None => Rule::Unenforceable("this must be a positive number of at most 8 digits"),
            },
            "minLength" => at_least(Kind::String)?,
            "maxLength" => at_most(Kind::String)?,
            "minItems" => at_least(Kind::Array)?,
            "maxItems" => at_most(Kind::Array)?,
            "minProperties" => at_least(Kind::Object)?,
            "maxProperties" => at_most(Kind::Object)?,
            "pattern" => Rule::Pattern(self.pattern(keyword.text()?)?),
            "format" => match keyword.value.as_str().and_then(formats::pattern) {
                Some(pattern) => Rule::Pattern(self.pattern(&pattern)?),
                None => return Ok(None),
            },
            "prefixItems" if source.has_any(&["items"]) => return Ok(None),
            "items" | "prefixItems" => self.items(keyword)?,
            "contains" => {
                let count =
                    |name, default| source.keyword(name).map_or(Ok(default), Keyword::count);
                // Before draft 2019-09, validators ask for one item whatever `minContains` says.
                let fewest = usize::from(self.draft < Draft::Draft201909);
                let counts =
                    count("minContains", 1)?.max(fewest)..=count("maxContains", usize::MAX)?;
                Rule::Contains(self.only(keyword), counts)
            }
            "uniqueItems" if keyword.value == true => Rule::Unique,
            "patternProperties" if source.has_any(&["properties"]) => return Ok(None),
            "additionalProperties" if source.has_any(&["properties", "patternProperties"]) => {
                return Ok(None);
            }
            "properties" | "patternProperties" | "additionalProperties" => {
                self.properties(keyword)?
            }
            // The flag of draft 3 is read with the `properties` around it.
            "required" if !keyword.value.is_boolean() => keyword.keys(keyword.value)?,
            "propertyNames" => Rule::KeyNames(self.only(keyword)),
            "dependencies" | "dependentRequired" | "dependentSchemas" => {
                self.dependencies(keyword)?
            }
            // pydantic finds a union's branch by its tag, even if the tag has a default.
            "discriminator" => match keyword.value["propertyName"].as_str() {
                Some(tag) => Rule::Required(vec![tag.to_owned()]),
                None => return Ok(None),
            },
            "$dynamicRef" | "$recursiveRef" | "extends" | "disallow" => {
                Rule::Unenforceable("this keyword is not supported")
            }
            _ => return Ok(None),
        };
        Ok(Some(self.add(keyword, rule)))
    }

    fn reference(&mut self, keyword: Keyword<'a, '_>) -> Read<RuleId> {
        let reference = keyword.text()?;
        match keyword.source.resolver.lookup(reference) {
            Ok(target) if target.contents().get(NOT_FETCHED).is_none() => {
                let (schema, resolver, _) = target.into_inner();
                Ok(self.queue(schema, resolver))
            }
            Err(_) if reference.starts_with('#') => {
                let problem = format!("{} is not in the schema", keyword.value);
                Err(Fault::new(Cause::Impossible, keyword.place(), problem))
            }
            _ => Ok(self.add(keyword, Rule::Unenforceable(OTHER_DOCUMENT))),
        }
    }

    fn pattern(&mut self, source: &str) -> Read<Rc<Pattern>> {
        if let Some(known) = self.patterns.get(source) {
            return Ok(Rc::clone(known));
        }
        let pattern = Rc::new(Pattern::new(source));
        self.rules.spend(pattern.work)?;
        self.patterns.insert(source.to_owned(), Rc::clone(&pattern));
        Ok(pattern)
    }

    fn condition(&mut self, keyword: Keyword<'a, '_>) -> Rule {
        let holds = self.only(keyword);
        let fails = self.add(keyword, Rule::Not(holds));
        let branches = [(fails, "else"), (holds, "then")].map(|(condition, name)| {
            let mut parts = vec![condition];
            parts.extend(keyword.source.keyword(name).map(|branch| self.only(branch)));
            self.add(keyword, Rule::All(parts))
        });
        Rule::Any(branches.into())
    }

    /// For each key, either it is absent or what depends on it holds.
    fn dependencies(&mut self, keyword: Keyword<'a, '_>) -> Read<Rule> {
        let mut parts = Vec::new();
        for (key, dependent) in keyword.entries()? {
            let is_object = self.add(keyword, Rule::Types(vec!["object"]));
            let has_key = self.add(keyword, Rule::Required(vec![key.clone()]));
            let applies = self.add(keyword, Rule::All(vec![is_object, has_key]));
            let absent = self.add(keyword, Rule::Not(applies));
            let dependent = match dependent {
                Value::Array(_) => self.add(keyword, keyword.keys(dependent)?),
                Value::String(other) => self.add(keyword, Rule::Required(vec![other.clone()])),
                schema => self.inner(keyword, schema),
            };
            parts.push(self.add(keyword, Rule::Any(vec![absent, dependent])));
        }
        Ok(Rule::All(parts))
    }

    fn items(&mut self, keyword: Keyword<'a, '_>) -> Read<Rule> {
        // Before draft 2020-12, a tuple was a list in `items`.
        let (prefix, rest) = if keyword.source.schema["items"].is_array() {
            ("items", "additionalItems")
        } else {
            ("prefixItems", "items")
        };
        let prefix = keyword
            .source
            .keyword(prefix)
            .map(|prefix| self.each(prefix));
        Ok(Rule::Items {
            prefix: prefix.transpose()?.unwrap_or_default(),
            rest: keyword.source.keyword(rest).map(|rest| self.only(rest)),
        })
    }

    fn properties(&mut self, keyword: Keyword<'a, '_>) -> Read<Rule> {
        let source = keyword.source;
        let mut properties = Properties::default();
        let mut flagged = Vec::new();
        if let Some(named) = source.keyword("properties") {
            for (key, schema) in named.entries()? {
                properties
                    .named
                    .insert(key.clone(), self.inner(named, schema));
                if schema["required"] == true {
                    flagged.push(key.clone());
                }
            }
        }
        if let Some(by_pattern) = source.keyword("patternProperties") {
            for (pattern, schema) in by_pattern.entries()? {
                let pattern = self.pattern(pattern)?;
                properties
                    .patterns
                    .push((pattern, self.inner(by_pattern, schema)));
            }
        }
        properties.rest = source
            .keyword("additionalProperties")
            .map(|rest| self.only(rest));
        if flagged.is_empty() {
            return Ok(Rule::Properties(properties));
        }
        let properties = self.add(keyword, Rule::Properties(properties));
        let required = self.add(keyword, Rule::Required(flagged));
        let required = self.add(keyword, Rule::Advisory(required));
        Ok(Rule::All(vec![properties, required]))
    }

    fn choices(&mut self, keyword: Keyword, values: &[Value]) -> Rule {
        let mut scalars = Vec::new();
        let mut branches = Vec::new();
        for value in values {
            let rule = match value {
                Value::Array(items) => self.exact_array(keyword, items),
                Value::Object(members) => self.exact_object(keyword, members),
                _ if value.is_f64() && value.as_f64().map(f64::abs) >= Some(FIRST_INEXACT) => {
                    Rule::Unenforceable("a number this large may have been rounded")
                }
                _ => {
                    scalars.push(value.clone());
                    continue;
                }
            };
            branches.push(self.add(keyword, rule));
        }
        if branches.is_empty() {
            return Rule::Choices(scalars);
        }
        branches.push(self.add(keyword, Rule::Choices(scalars)));
        Rule::Any(branches)
    }

    fn exactly(&mut self, keyword: Keyword, value: &Value) -> RuleId {
        let rule = self.choices(keyword, std::slice::from_ref(value));
        self.add(keyword, rule)
    }

    fn exact_array(&mut self, keyword: Keyword, items: &[Value]) -> Rule {
        let prefix = items
            .iter()
            .map(|item| self.exactly(keyword, item))
            .collect();
        let parts = [
            Rule::Types(vec!["array"]),
            Rule::Size(Kind::Array, items.len()..=usize::MAX),
            Rule::Size(Kind::Array, 0..=items.len()),
            Rule::Items { prefix, rest: None },
        ];
        Rule::All(parts.map(|part| self.add(keyword, part)).into())
    }

    fn exact_object(&mut self, keyword: Keyword, members: &serde_json::Map<String, Value>) -> Rule {
        let mut properties = Properties::default();
        for (key, value) in members {
            properties
                .named
                .insert(key.clone(), self.exactly(keyword, value));
        }
        properties.rest = Some(self.add(keyword, Rule::Any(Vec::new())));
        let parts = [
            Rule::Types(vec!["object"]),
            Rule::Properties(properties),
            Rule::Required(members.keys().cloned().collect()),
        ];
        Rule::All(parts.map(|part| self.add(keyword, part)).into())
    }
}
