//! Protobuf's text format, read without a schema.
//!
//! A reflection library would need all of XLA's messages declared, and would cost every process its start-up.

use super::ProfileError;

const DEEPEST: usize = 64;

pub struct Field<'a> {
    pub name: &'a str,
    pub value: Value<'a>,
    source: &'a str,
    offset: usize,
}

pub enum Value<'a> {
    /// A number, a name, or what lies between a string's quotes.
    Scalar(&'a str),
    Message(Vec<Field<'a>>),
}

impl<'a> Field<'a> {
    pub fn error(&self, message: impl std::fmt::Display) -> ProfileError {
        error_at(self.source, self.offset, message)
    }

    pub fn scalar(&self) -> Result<&'a str, ProfileError> {
        match self.value {
            Value::Scalar(text) => Ok(text),
            Value::Message(_) => Err(self.error(format_args!("`{}` must be a single value", self.name))),
        }
    }

    pub fn fields(&self) -> Result<&[Self], ProfileError> {
        match &self.value {
            Value::Message(fields) => Ok(fields),
            Value::Scalar(_) => Err(self.error(format_args!("`{}` must be a message", self.name))),
        }
    }

    pub fn optional(&self, name: &str) -> Result<Option<&Self>, ProfileError> {
        let mut found = self.fields()?.iter().filter(|field| field.name == name);
        match (found.next(), found.next()) {
            (_, Some(second)) => Err(second.error(format_args!("`{name}` is given twice"))),
            (first, None) => Ok(first),
        }
    }

    pub fn required(&self, name: &str) -> Result<&Self, ProfileError> {
        self.optional(name)?.ok_or_else(|| self.error(format_args!("`{}` has no `{name}`", self.name)))
    }

    /// The message's fields, each of which must have one of `names`.
    pub fn only(&self, names: &[&str]) -> Result<&[Self], ProfileError> {
        match self.fields()?.iter().find(|field| !names.contains(&field.name)) {
            Some(field) => Err(field.error(format_args!("unknown field `{}`", field.name))),
            None => self.fields(),
        }
    }
}

/// The whole text, as one message. A list becomes a field for each of its items.
pub fn parse(source: &str) -> Result<Field<'_>, ProfileError> {
    let fields = Parser { source, rest: source.trim_start_matches('\u{feff}') }.message(None, 0)?;
    Ok(Field { name: "", value: Value::Message(fields), source, offset: 0 })
}

struct Parser<'a> {
    source: &'a str,
    rest: &'a str,
}

impl<'a> Parser<'a> {
    fn message(&mut self, end: Option<char>, depth: usize) -> Result<Vec<Field<'a>>, ProfileError> {
        let mut fields = Vec::new();
        while !end.map_or(self.peek().is_none(), |end| self.eat(end)) {
            let (source, offset, name) = (self.source, self.offset(), self.word("a field's name")?);
            self.eat(':');
            let mut add = |value| fields.push(Field { name, value, source, offset });
            if self.eat('[') {
                while !self.eat(']') {
                    add(self.value(depth)?);
                    self.eat(',');
                }
            } else {
                add(self.value(depth)?);
            }
            let _separator = self.eat(',') || self.eat(';');
        }
        Ok(fields)
    }

    fn value(&mut self, depth: usize) -> Result<Value<'a>, ProfileError> {
        if depth == DEEPEST {
            return Err(error_at(self.source, self.offset(), "messages are nested too deeply"));
        }
        for (start, end) in [('{', '}'), ('<', '>')] {
            if self.eat(start) {
                return self.message(Some(end), depth + 1).map(Value::Message);
            }
        }
        match self.peek() {
            Some(quote @ ('"' | '\'')) => self.string(quote),
            _ => self.word("a value"),
        }
        .map(Value::Scalar)
    }

    fn string(&mut self, quote: char) -> Result<&'a str, ProfileError> {
        let (text, mut escaped) = (&self.rest[1..], false);
        let end = text.find(|letter| {
            let is_end = letter == '\n' || letter == quote && !escaped;
            escaped = letter == '\\' && !escaped;
            is_end
        });
        let end = end.filter(|&end| text[end..].starts_with(quote));
        let end = end.ok_or_else(|| error_at(self.source, self.offset(), "the string has no end"))?;
        self.rest = &text[end + 1..];
        Ok(&text[..end])
    }

    fn word(&mut self, expected: &str) -> Result<&'a str, ProfileError> {
        let is_inside = |byte: &u8| byte.is_ascii_alphanumeric() || b"_.+-".contains(byte);
        let (word, rest) = self.rest.split_at(self.rest.bytes().take_while(is_inside).count());
        if word.is_empty() {
            let found = self.peek().map_or("the end of the text".into(), |letter| format!("{letter:?}"));
            return Err(error_at(self.source, self.offset(), format_args!("expected {expected}, but found {found}")));
        }
        self.rest = rest;
        Ok(word)
    }

    /// Skips spaces and comments.
    fn peek(&mut self) -> Option<char> {
        loop {
            self.rest = self.rest.trim_ascii_start();
            match self.rest.chars().next() {
                Some('#') => self.rest = self.rest.split_once(['\n', '\r']).map_or("", |(_, rest)| rest),
                next => return next,
            }
        }
    }

    fn eat(&mut self, mark: char) -> bool {
        let is_next = self.peek() == Some(mark);
        self.rest = &self.rest[usize::from(is_next)..];
        is_next
    }

    fn offset(&self) -> usize {
        self.source.len() - self.rest.len()
    }
}

fn error_at(source: &str, offset: usize, message: impl std::fmt::Display) -> ProfileError {
    let before = &source[..offset];
    let column = before.chars().rev().take_while(|&letter| letter != '\n').count() + 1;
    ProfileError(format!("line {}, column {column}: {message}", before.matches('\n').count() + 1))
}
