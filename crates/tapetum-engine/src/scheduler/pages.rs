//! Tracks which pages of the KV cache are in use, and what the others still hold for the prefix
//! cache. The slots of recurrent states are tracked in the same way.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use tapetum_kernels::PAGE_TOKENS;

/// A key names a page's tokens and everything before them.
pub type PageKey = blake3::Hash;

#[derive(Clone, Default)]
struct Page {
    users: usize,
    key: Option<PageKey>,
    /// The pool's clock when the last user left.
    released: u64,
}

pub struct PagePool {
    pages: Vec<Page>,
    /// This is a stack, so that memory which has been touched is used again first.
    empty: Vec<u32>,
    /// Pages with a key and no user are kept in the order in which they were released.
    idle: BTreeMap<u64, u32>,
    by_key: HashMap<PageKey, u32>,
    clock: u64,
}

impl PagePool {
    pub fn new(count: usize) -> Self {
        Self {
            pages: vec![Page::default(); count],
            empty: (0..count as u32).rev().collect(),
            idle: BTreeMap::new(),
            by_key: HashMap::new(),
            clock: 0,
        }
    }

    pub fn available(&self) -> usize {
        self.empty.len() + self.idle.len()
    }

    /// Takes an empty page, or else evicts the one that has been idle longest.
    pub fn take(&mut self) -> Option<u32> {
        let page = match self.empty.pop() {
            Some(empty) => empty,
            None => {
                let (_, oldest) = self.idle.pop_first()?;
                oldest
            }
        };
        if let Some(key) = self.pages[page as usize].key.take() {
            self.by_key.remove(&key);
        }
        self.pages[page as usize].users = 1;
        Some(page)
    }

    /// Takes pages until `table` has room for `tokens`. Returns false if they run out first.
    pub fn grow(&mut self, table: &mut Vec<u32>, tokens: usize) -> bool {
        while table.len() * PAGE_TOKENS < tokens {
            let Some(page) = self.take() else {
                return false;
            };
            table.push(page);
        }
        true
    }

    pub fn find(&self, key: PageKey) -> Option<u32> {
        self.by_key.get(&key).copied()
    }

    pub fn is_used(&self, page: u32) -> bool {
        self.pages[page as usize].users > 0
    }

    pub fn has_one_user(&self, page: u32) -> bool {
        self.pages[page as usize].users == 1
    }

    pub fn is_published(&self, page: u32) -> bool {
        self.pages[page as usize].key.is_some()
    }

    /// Takes a page out of the prefix cache. Its users keep it.
    pub fn unpublish(&mut self, index: u32) {
        let page = &mut self.pages[index as usize];
        let Some(key) = page.key.take() else {
            return;
        };
        self.by_key.remove(&key);
        if page.users == 0 {
            self.idle.remove(&page.released);
            self.empty.push(index);
        }
    }

    pub fn share(&mut self, page: u32) {
        let page = &mut self.pages[page as usize];
        if page.users == 0 {
            self.idle.remove(&page.released);
        }
        page.users += 1;
    }

    /// Makes a full page findable. If another already holds the same, that one is returned to use
    /// in its place, so that a sequence which is preempted can always find the pages that its
    /// siblings hold.
    pub fn publish(&mut self, page: u32, key: PageKey) -> u32 {
        let published = *self.by_key.entry(key).or_insert(page);
        self.pages[published as usize].key = Some(key);
        self.share(published);
        self.release(&[page]);
        published
    }

    /// Publishes those of a table's `filled` entries that have a key.
    pub fn publish_filled(
        &mut self,
        table: &mut [u32],
        filled: Range<usize>,
        key_of: impl Fn(usize) -> Option<PageKey>,
    ) {
        for index in filled {
            if let Some(key) = key_of(index) {
                table[index] = self.publish(table[index], key);
            }
        }
    }

    /// A sequence's last pages are released first, and so evicted first, since a page is of no use
    /// without those before it.
    pub fn release(&mut self, pages: &[u32]) {
        for &index in pages.iter().rev() {
            let page = &mut self.pages[index as usize];
            page.users -= 1;
            if page.users > 0 {
                continue;
            }
            if page.key.is_some() {
                self.clock += 1;
                page.released = self.clock;
                self.idle.insert(self.clock, index);
            } else {
                self.empty.push(index);
            }
        }
    }
}
