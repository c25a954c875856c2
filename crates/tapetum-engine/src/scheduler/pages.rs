//! Which pages of the KV cache are in use, and what the others still hold.

use std::collections::{BTreeMap, HashMap};

/// Names a page's tokens and everything before them.
pub type PageKey = blake3::Hash;

#[derive(Clone, Default)]
struct Page {
    users: usize,
    key: Option<PageKey>,
    released: u64,
}

pub struct PagePool {
    pages: Vec<Page>,
    /// A stack, so that memory which has been touched is used again first.
    empty: Vec<u32>,
    /// Pages with a key and no user, by when they were released.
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

    /// An empty page, or else the one that has been idle longest.
    pub fn take(&mut self) -> Option<u32> {
        let page = self
            .empty
            .pop()
            .or_else(|| Some(self.idle.pop_first()?.1))?;
        if let Some(key) = self.pages[page as usize].key.take() {
            self.by_key.remove(&key);
        }
        self.pages[page as usize].users = 1;
        Some(page)
    }

    pub fn find(&self, key: PageKey) -> Option<u32> {
        self.by_key.get(&key).copied()
    }

    pub fn is_used(&self, page: u32) -> bool {
        self.pages[page as usize].users > 0
    }

    pub fn share(&mut self, page: u32) {
        let page = &mut self.pages[page as usize];
        if page.users == 0 {
            self.idle.remove(&page.released);
        }
        page.users += 1;
    }

    /// Makes a full page findable. If another already holds the same, that one is returned to use in its place, so
    /// that a sequence which is preempted can always find the pages that its siblings hold.
    pub fn publish(&mut self, page: u32, key: PageKey) -> u32 {
        let published = *self.by_key.entry(key).or_insert(page);
        self.pages[published as usize].key = Some(key);
        self.share(published);
        self.release(&[page]);
        published
    }

    /// The last go first, since a page is no use without those before it.
    pub fn release(&mut self, pages: &[u32]) {
        for &index in pages.iter().rev() {
            let page = &mut self.pages[index as usize];
            page.users -= 1;
            if page.users == 0 && page.key.is_some() {
                self.clock += 1;
                page.released = self.clock;
                self.idle.insert(self.clock, index);
            } else if page.users == 0 {
                self.empty.push(index);
            }
        }
    }
}
