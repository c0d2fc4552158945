//! The log of the whole test process, as text.

use std::io::{self, Write};
use std::sync::{Mutex, Once};

static TEXT: Mutex<Vec<u8>> = Mutex::new(Vec::new());

struct Sink;

impl Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        TEXT.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn capture() {
    static ONCE: Once = Once::new();
    let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG);
    ONCE.call_once(|| subscriber.with_writer(|| Sink).init());
}

/// The lines so far that contain `text`.
pub fn with(text: &str) -> Vec<String> {
    let all = TEXT.lock().unwrap();
    String::from_utf8_lossy(&all)
        .lines()
        .filter(|line| line.contains(text))
        .map(Into::into)
        .collect()
}
