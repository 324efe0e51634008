//! The tokens of MLIR text. Every method first skips spaces and comments.

use std::borrow::Cow;

use crate::ReadError;
use crate::error::{Result, invalid};

#[derive(Clone, Copy, Default)]
pub struct Scanner<'a> {
    text: &'a str,
    /// Always at the boundary of a character.
    offset: usize,
    /// How far lines have been counted, how many ended before there, and where the last began.
    counted: usize,
    line: usize,
    line_start: usize,
}

fn is_word_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'.' | b'$')
}

pub fn hex_byte(pair: &[u8]) -> Option<u8> {
    let digit = |index: usize| char::from(*pair.get(index)?).to_digit(16);
    Some((digit(0)? << 4 | digit(1)?) as u8)
}

impl<'a> Scanner<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, ..Self::default() }
    }

    fn rest(&self) -> &'a [u8] {
        &self.text.as_bytes()[self.offset..]
    }

    fn advance(&mut self, length: usize) -> &'a str {
        self.offset += length;
        &self.text[self.offset - length..self.offset]
    }

    fn take_while(&mut self, test: impl Fn(u8) -> bool) -> &'a str {
        self.advance(self.rest().iter().take_while(|&&byte| test(byte)).count())
    }

    /// The first byte of the next token.
    pub fn peek(&mut self) -> Option<u8> {
        loop {
            match self.rest() {
                [b' ' | b'\t' | b'\r' | b'\n', ..] => self.offset += 1,
                rest @ [b'/', b'/', ..] => {
                    self.offset += rest.iter().take_while(|byte| !matches!(byte, b'\r' | b'\n')).count()
                }
                rest => return rest.first().copied(),
            }
        }
    }

    /// Where the next token is, counting from 1.
    pub fn line_and_column(&mut self) -> (u32, u32) {
        self.peek();
        for (index, _) in self.text[self.counted..self.offset].match_indices('\n') {
            (self.line, self.line_start) = (self.line + 1, self.counted + index + 1);
        }
        self.counted = self.offset;
        (self.line as u32 + 1, (self.offset - self.line_start) as u32 + 1)
    }

    pub fn at(&mut self, token: &str) -> bool {
        self.peek() == token.bytes().next() && self.rest().starts_with(token.as_bytes())
    }

    pub fn eat(&mut self, token: &str) -> bool {
        let found = self.at(token);
        if found {
            self.offset += token.len();
        }
        found
    }

    pub fn expect(&mut self, token: &str) -> Result<()> {
        if self.eat(token) { Ok(()) } else { Err(self.expected(&format!("`{token}`"))) }
    }

    /// Like [`Scanner::eat`], but not the start of a longer word.
    pub fn eat_word(&mut self, word: &str) -> bool {
        self.at(word) && !self.rest().get(word.len()).is_some_and(|&byte| is_word_byte(byte)) && self.eat(word)
    }

    #[cold]
    pub fn expected(&mut self, what: &str) -> ReadError {
        if self.peek().is_none() {
            return invalid!("expected {what}, but the text ends");
        }
        let found: String = self.text[self.offset..].chars().take_while(|c| !c.is_whitespace()).take(24).collect();
        invalid!("expected {what}, but found `{}`", found.escape_debug())
    }

    fn token(&mut self, what: &str, test: impl Fn(u8) -> bool) -> Result<&'a str> {
        self.peek();
        Some(self.take_while(test)).filter(|token| !token.is_empty()).ok_or_else(|| self.expected(what))
    }

    pub fn word(&mut self) -> Result<&'a str> {
        self.token("a name", is_word_byte)
    }

    /// The name of a value, without its `%`.
    pub fn value_name(&mut self) -> Result<&'a str> {
        self.expect("%")?;
        self.token("a name", |byte| is_word_byte(byte) || byte == b'-')
    }

    pub fn size(&mut self) -> Result<usize> {
        let digits = self.token("a number", |byte| byte.is_ascii_digit())?;
        digits.parse().map_err(|_| invalid!("the number {digits} is too large"))
    }

    /// The text of an integer, a float or a boolean.
    pub fn number(&mut self) -> Result<&'a str> {
        self.token("a number", |byte| byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'-' | b'+'))
    }

    /// A string as it is written, without its quotes.
    pub fn raw_string(&mut self) -> Result<&'a str> {
        let start = *self;
        self.expect("\"")?;
        let mut end = self.offset;
        while let Some(length) = self.text[end..].find('"') {
            end += length;
            let escapes = self.text[self.offset..end].bytes().rev().take_while(|&byte| byte == b'\\').count();
            if escapes % 2 == 0 {
                let contents = self.advance(end - self.offset);
                self.offset += 1;
                return Ok(contents);
            }
            end += 1;
        }
        *self = start;
        Err(invalid!("the string does not end"))
    }

    pub fn string(&mut self) -> Result<Cow<'a, str>> {
        Ok(match self.bytes()? {
            Cow::Borrowed(bytes) => String::from_utf8_lossy(bytes),
            Cow::Owned(bytes) => String::from_utf8_lossy(&bytes).into_owned().into(),
        })
    }

    /// A string, which need not be UTF-8.
    pub fn bytes(&mut self) -> Result<Cow<'a, [u8]>> {
        let raw = self.raw_string()?;
        if !raw.contains('\\') {
            return Ok(raw.as_bytes().into());
        }
        let (mut rest, mut bytes) = (raw.as_bytes(), Vec::with_capacity(raw.len()));
        while !rest.is_empty() {
            let (byte, length) = match rest {
                [b'\\', b'n', ..] => (b'\n', 2),
                [b'\\', b't', ..] => (b'\t', 2),
                [b'\\', byte @ (b'\\' | b'"'), ..] => (*byte, 2),
                [b'\\', digits @ ..] => {
                    (hex_byte(digits).ok_or_else(|| invalid!("a string has an unknown escape"))?, 3)
                }
                _ => (rest[0], 1),
            };
            bytes.push(byte);
            rest = &rest[length..];
        }
        Ok(bytes.into())
    }

    /// A word, or a string.
    pub fn name(&mut self) -> Result<Cow<'a, str>> {
        if self.at("\"") { self.string() } else { self.word().map(Cow::from) }
    }

    pub fn symbol(&mut self) -> Result<Cow<'a, str>> {
        self.expect("@")?;
        self.name()
    }

    /// Skips to the next `stop` that is outside all strings and brackets.
    pub fn skip_to(&mut self, stop: &str) -> Result<()> {
        let mut depth = 0usize;
        while depth > 0 || !self.at(stop) {
            match self.peek() {
                Some(b'"') => drop(self.raw_string()?),
                Some(b'-') if self.eat("->") => {}
                Some(b'(' | b'[' | b'{' | b'<') => (depth, self.offset) = (depth + 1, self.offset + 1),
                Some(b')' | b']' | b'}' | b'>') if depth > 0 => (depth, self.offset) = (depth - 1, self.offset + 1),
                Some(b')' | b']' | b'}' | b'>') | None => return Err(self.expected(&format!("`{stop}`"))),
                Some(_) => self.offset = self.text.ceil_char_boundary(self.offset + 1),
            }
        }
        Ok(())
    }

    /// Skips the `<...>` of a dialect's attribute or type, if there is one.
    pub fn skip_parameters(&mut self) -> Result<()> {
        if self.eat("<") { self.skip_to(">").and_then(|()| self.expect(">")) } else { Ok(()) }
    }
}
