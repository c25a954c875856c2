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
            Source::new(query_name, heads.query_width(), queries),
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

fn stored_rows(config: &BlockConfig, share: &HeadShare, role: Role) -> Vec<usize> {
    let size = config.heads.size;
    let heads = match role {
        Role::Query => share.query.clone(),
        Role::Key | Role::Value => share.key_value.clone(),
    };
    // The kernels rotate value `i` with value `i + size / 2`, so a checkpoint's adjacent pairs are moved apart.
    let separates_pairs = config.adjacent_rotary_pairs && role != Role::Value;
    let mut rows = Vec::new();
    for head in heads {
        let first = stored_head(config, role, head) * size;
        if separates_pairs {
            rows.extend((first..first + size).step_by(2));
            rows.extend((first + 1..first + size).step_by(2));
        } else {
            rows.extend(first..first + size);
        }
    }
    rows
}

/// Returns a head's index among all the heads of the tensor that holds it.
fn stored_head(config: &BlockConfig, role: Role, head: usize) -> usize {
    let heads = config.heads;
    match config.names.qkv {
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
