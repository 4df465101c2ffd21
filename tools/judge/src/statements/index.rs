//! Finds the parts of the material that have a claim's words, in one pass over the material.

use std::cmp::Reverse;
use std::collections::HashMap;

use crate::clause::Place;
use crate::text::{Span, part, sentences, unmarked, words};
use crate::{Case, Change, Source};

/// A window is whole sentences of one item of evidence, and ends once it has this many bytes.
const WINDOW: usize = 300;
/// How many windows are compared with one claim. Those with its rarest words come first.
const CANDIDATES: usize = 64;

/// Where the material that can support has each word of the output.
pub struct Index {
    windows: Vec<Place>,
    /// Windows by key, in ascending order.
    postings: HashMap<u64, Vec<usize>>,
    /// Each sentence of the output, and where the material has it too.
    copies: HashMap<String, Option<Place>>,
}

impl Index {
    pub fn new(case: &Case, output: &str, wanted: impl IntoIterator<Item = u64>) -> Self {
        let postings = wanted.into_iter().map(|key| (key, Vec::new())).collect();
        let copies = sentences(output).map(|it| (unwrapped(part(output, it)), None)).collect();
        let mut index = Self { windows: Vec::new(), postings, copies };
        for (number, item) in case.supporting() {
            if let Source::Read { path } | Source::Change { path, change: Change::Written } =
                &item.source
            {
                index.add(number, 0..0, path);
            }
            for span in sentences(&item.text) {
                let sentence = unwrapped(part(&item.text, span.clone()));
                if let Some(copy) = index.copies.get_mut(&sentence) {
                    copy.get_or_insert(Place { item: number, span });
                }
            }
            let mut sentences = sentences(&item.text);
            while let Some(mut window) = sentences.next() {
                while window.len() < WINDOW
                    && let Some(next) = sentences.next()
                {
                    window.end = next.end;
                }
                index.add(number, window.clone(), part(&item.text, window));
            }
        }
        index
    }

    pub fn has(&self, key: u64) -> bool {
        !self.windows_of(key).is_empty()
    }

    /// Where the material has a whole sentence of the output.
    pub fn copy(&self, sentence: &str) -> Option<Place> {
        self.copies.get(&unwrapped(sentence))?.clone()
    }

    pub fn item_has(&self, item: usize, key: u64) -> bool {
        let of = |window: &usize| self.windows.get(*window).map(|it| it.item);
        self.windows_of(key).binary_search_by_key(&Some(item), of).is_ok()
    }

    /// The windows that have the most of `keys`, best first.
    pub fn closest<'a>(&'a self, keys: &[u64]) -> impl Iterator<Item = Place> + use<'a> {
        let mut lists: Vec<_> =
            keys.iter().map(|key| self.windows_of(*key)).filter(|it| !it.is_empty()).collect();
        lists.sort_by_key(|list| list.len());
        let mut windows: Vec<_> =
            lists.iter().copied().flatten().copied().take(CANDIDATES).collect();
        windows.sort_unstable();
        windows.dedup();
        windows.sort_by_cached_key(|it| {
            Reverse(lists.iter().filter(|list| list.binary_search(it).is_ok()).count())
        });
        windows.into_iter().filter_map(|window| self.windows.get(window).cloned())
    }

    /// Takes at most `most` windows, each the best for the keys still left, and leaves in `keys` those of none.
    pub fn cover(&self, keys: &mut Vec<u64>, most: usize) -> Vec<Place> {
        let mut taken = Vec::new();
        while taken.len() < most
            && let Some(place) = self.closest(keys).next()
        {
            let order = |it: &Place| (it.item, it.span.end);
            let window = self.windows.partition_point(|it| order(it) < order(&place));
            keys.retain(|key| self.windows_of(*key).binary_search(&window).is_err());
            taken.push(place);
        }
        taken
    }

    fn windows_of(&self, key: u64) -> &[usize] {
        self.postings.get(&key).map_or(&[], Vec::as_slice)
    }

    fn add(&mut self, item: usize, span: Span, text: &str) {
        let window = self.windows.len();
        let mut wanted = false;
        for word in words(text) {
            let list = self.postings.get_mut(&word.key);
            if let Some(list) = list.filter(|list| list.last() != Some(&window)) {
                list.push(window);
                wanted = true;
            }
        }
        if wanted {
            self.windows.push(Place { item, span });
        }
    }
}

fn unwrapped(sentence: &str) -> String {
    unmarked(sentence).split_whitespace().collect::<Vec<_>>().join(" ")
}
