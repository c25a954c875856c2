//! Finds the stored rows of one rank's queries, keys and values, which are loaded as one layer.

use super::config::{BlockConfig, QkvNames};
use super::linear::Source;
use super::share::HeadShare;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Query,
    Key,
    Value,
}

pub fn sources(config: &BlockConfig, share: &HeadShare) -> Vec<Source> {
    let heads = config.heads;
    let queries = stored_rows(config, share, Role::Query);
    let keys = stored_rows(config, share, Role::Key);
    let values = stored_rows(config, share, Role::Value);
    match config.names.qkv {
        QkvNames::Separate([query_name, key_name, value_name]) => vec![
            Source::new(query_name, stored_query_rows(config), queries),
            Source::new(key_name, heads.key_width(), keys),
            Source::new(value_name, heads.key_width(), values),
        ],
        QkvNames::Fused(name) | QkvNames::Grouped(name) => {
            let all_rows = heads.fused_width() + 3 * config.padding_heads * heads.size;
            vec![Source::new(
                name,
                all_rows,
                [queries, keys, values].concat(),
            )]
        }
    }
}

fn stored_query_rows(config: &BlockConfig) -> usize {
    let blocks_per_head = if config.has_attention_gate { 2 } else { 1 };
    blocks_per_head * config.heads.query_width()
}

/// Returns the rows of the gates, which are stored between those of the queries.
pub fn gate_source(config: &BlockConfig, share: &HeadShare) -> Option<Source> {
    let (QkvNames::Separate([name, ..]), true) = (config.names.qkv, config.has_attention_gate)
    else {
        return None;
    };
    let size = config.heads.size;
    let gate_rows = |head: usize| (2 * head + 1) * size..(2 * head + 2) * size;
    let rows = share.query.clone().flat_map(gate_rows);
    Some(Source::new(name, stored_query_rows(config), rows))
}

/// Returns the order in which the values of a query's or a key's head are loaded.
///
/// The kernels rotate value `i` with value `i + size / 2`, so each of a checkpoint's pairs is moved that far apart.
/// Values that are not rotated fill the rest of both halves. No score changes, since queries and keys are moved alike.
pub fn rotary_order(config: &BlockConfig) -> Vec<usize> {
    let size = config.heads.size;
    let rotated = config.rotary_size.unwrap_or(size);
    let (mut low, mut high): (Vec<usize>, Vec<usize>) = if config.adjacent_rotary_pairs {
        (0..rotated).partition(|value| value % 2 == 0)
    } else {
        let section = rotated / config.rotary_sections;
        (0..rotated).partition(|&value| value % section < section / 2)
    };
    let middle = rotated.midpoint(size);
    low.extend(rotated..middle);
    high.extend(middle..size);
    [low, high].concat()
}

fn stored_rows(config: &BlockConfig, share: &HeadShare, role: Role) -> Vec<usize> {
    let size = config.heads.size;
    let heads = match role {
        Role::Query => share.query.clone(),
        Role::Key | Role::Value => share.key_value.clone(),
    };
    let order = match role {
        Role::Query | Role::Key => rotary_order(config),
        Role::Value => (0..size).collect(),
    };
    let mut rows = Vec::new();
    for head in heads {
        let first = stored_head(config, role, head) * size;
        rows.extend(order.iter().map(|value| first + value));
    }
    rows
}

/// Returns a head's index among all the heads of the tensor that holds it.
fn stored_head(config: &BlockConfig, role: Role, head: usize) -> usize {
    let heads = config.heads;
    match config.names.qkv {
        QkvNames::Separate(_) if role == Role::Query && config.has_attention_gate => 2 * head,
        QkvNames::Separate(_) => head,
        QkvNames::Fused(_) => {
            let first_key = heads.query + config.padding_heads;
            let first_value = first_key + heads.key_value + config.padding_heads;
            match role {
                Role::Query => head,
                Role::Key => first_key + head,
                Role::Value => first_value + head,
            }
        }
        QkvNames::Grouped(_) => {
            let group_queries = heads.query / heads.key_value;
            let group_heads = group_queries + 2;
            match role {
                Role::Query => head / group_queries * group_heads + head % group_queries,
                Role::Key => head * group_heads + group_queries,
                Role::Value => head * group_heads + group_queries + 1,
            }
        }
    }
}
