//! Ends streamed text before a stop string, however the tokens cut it.

/// An answer's text, of which an end that could start a stop string is held back.
pub(super) struct Stops<'a> {
    strings: &'a [String],
    text: String,
    released: usize,
    found: bool,
}

impl<'a> Stops<'a> {
    pub fn new(strings: &'a [String]) -> Self {
        Self { strings, text: String::new(), released: 0, found: false }
    }

    /// Adds a piece, and returns the text that is now known to come before any stop string.
    pub fn push(&mut self, piece: &str) -> &str {
        self.text += piece;
        let held = &self.text[self.released..];
        if let Some(at) = self.strings.iter().filter_map(|stop| held.find(stop.as_str())).min() {
            self.text.truncate(self.released + at);
            self.found = true;
            return self.release_all();
        }
        let could_stop = |&at: &usize| self.strings.iter().any(|stop| stop.starts_with(&held[at..]));
        self.release(held.char_indices().map(|(at, _)| at).find(could_stop).unwrap_or(held.len()))
    }

    pub fn found(&self) -> bool {
        self.found
    }

    /// What was held back for a stop string that did not come.
    pub fn release_all(&mut self) -> &str {
        self.release(self.text.len() - self.released)
    }

    pub fn into_text(self) -> String {
        self.text
    }

    fn release(&mut self, len: usize) -> &str {
        self.released += len;
        &self.text[self.released - len..self.released]
    }
}
