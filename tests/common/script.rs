//! A connection of lines whose behaviour is one closure.

use std::sync::{Arc, Mutex};

use pinloop::codec::Lines;
use pinloop::{Connection, Context, Exit, Idle};

/// The callback that a script is in.
#[derive(Clone, Copy, Debug)]
pub enum On<'a> {
    Started,
    Line(&'a str),
    Message(&'a str),
    Idle(Idle),
    HungUp,
    Lagged(u64),
    ShuttingDown,
    Stopped(&'a Exit),
}

pub struct Script(Box<Body>);

type Body = dyn FnMut(On<'_>, &mut Context<Script>);

/// Each connection gets its own copy of `body`, and so of the state that it captures.
pub fn script(
    body: impl FnMut(On<'_>, &mut Context<Script>) + Clone + Send + Sync + 'static,
) -> impl Fn() -> Script + Clone + Send + Sync + 'static {
    move || Script(Box::new(body.clone()))
}

/// Returns each line, and writes each message.
pub fn echo(on: On<'_>, cx: &mut Context<Script>) {
    if let On::Line(text) | On::Message(text) = on {
        cx.write(text);
    }
}

impl Connection for Script {
    type Codec = Lines;
    type Message = String;

    fn started(&mut self, cx: &mut Context<Self>) {
        self.0(On::Started, cx);
    }

    fn frame(&mut self, line: &[u8], cx: &mut Context<Self>) {
        self.0(On::Line(&String::from_utf8_lossy(line)), cx);
    }

    fn message(&mut self, text: String, cx: &mut Context<Self>) {
        self.0(On::Message(&text), cx);
    }

    fn idle(&mut self, kind: Idle, cx: &mut Context<Self>) {
        self.0(On::Idle(kind), cx);
    }

    fn hung_up(&mut self, cx: &mut Context<Self>) {
        self.0(On::HungUp, cx);
    }

    fn lagged(&mut self, missed: u64, cx: &mut Context<Self>) {
        self.0(On::Lagged(missed), cx);
    }

    fn shutting_down(&mut self, cx: &mut Context<Self>) {
        self.0(On::ShuttingDown, cx);
    }

    fn stopped(&mut self, why: &Exit, cx: &mut Context<Self>) {
        self.0(On::Stopped(why), cx);
    }
}

/// What actors have seen, for the test to look at.
pub struct Notes<T>(Arc<Mutex<Vec<T>>>);

impl<T: Clone> Notes<T> {
    /// One handle for the test, and one for an actor.
    pub fn pair() -> (Self, Self) {
        let notes = Self(Arc::default());
        (notes.clone(), notes)
    }

    pub fn add(&self, note: T) {
        self.0.lock().unwrap().push(note);
    }

    pub fn all(&self) -> Vec<T> {
        self.0.lock().unwrap().clone()
    }

    pub fn count(&self) -> usize {
        self.0.lock().unwrap().len()
    }
}

impl<T> Clone for Notes<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// `body`, with a note of how each of its connections ended.
pub fn noting_exits(
    mut body: impl FnMut(On<'_>, &mut Context<Script>) + Clone + Send + Sync + 'static,
) -> (impl Fn() -> Script + Clone + Send + Sync + 'static, Notes<Exit>) {
    let (exits, note) = Notes::pair();
    let make = script(move |on, cx| match on {
        On::Stopped(why) => note.add(why.clone()),
        _ => body(on, cx),
    });
    (make, exits)
}

/// The kind of I/O error that ended a connection.
#[track_caller]
pub fn io_kind(exit: &Exit) -> std::io::ErrorKind {
    let Exit::Io(error) = exit else { panic!("not an I/O error: {exit:?}") };
    error.kind()
}
