//! Sending files.

use std::io::{ErrorKind, Read};

use pinloop::{Listen, Runtime};
use pinloop_actors::file::Extent;
use tempfile::NamedTempFile;

use crate::common::script::{On, script};
use crate::common::{Client, Copying, body};

fn file_of(bytes: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    file
}

fn read(mut extent: Extent) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    extent.read_to_end(&mut bytes).map(|_| bytes)
}

/// Clients of a server that answers a path with the file: one that splices, and one that copies.
fn clients(runtime: &Runtime) -> [Client; 2] {
    let server = script(|on, cx| {
        let On::Line(path) = on else { return };
        let path = path.to_owned();
        cx.offload_then(
            || Extent::open(path),
            |_, opened, cx| match opened.unwrap() {
                Ok(file) => {
                    cx.write(file.len().to_string());
                    cx.write_from(file);
                    cx.write("end");
                }
                Err(error) => cx.write(error.to_string()),
            },
        );
    });
    [Listen::new("127.0.0.1:0"), Listen::new("127.0.0.1:0").stage(|| Copying)]
        .map(|listen| Client::connect(runtime.listen(listen, server.clone()).unwrap().address()))
}

#[test]
fn pipelined_files_and_errors_arrive_whole_and_in_order() {
    let lengths = [20_080_000, 0, 1, 64 << 10, (64 << 10) + 1, (128 << 10) + 1, 512 << 10, 9];
    let (runtime, files) = (Runtime::new().unwrap(), lengths.map(|length| file_of(&body(length))));
    for mut client in clients(&runtime) {
        let mut expected = Vec::new();
        for (file, length) in files.iter().zip(lengths) {
            let (path, folder) = (file.path(), file.path().parent().unwrap());
            client.send(format!("{}\n{}\n", path.display(), folder.display()));
            let head = format!("{length}\n").into_bytes();
            expected.extend([head, body(length), b"end\nnot a regular file\n".into()].concat());
        }
        client.close_write();
        assert!(client.rest() == expected);
    }
}

#[test]
fn a_file_that_shrinks_midway_resets_the_peer() {
    let runtime = Runtime::new().unwrap();
    for mut client in clients(&runtime) {
        let (file, mut got) = (file_of(&body(32 << 20)), Vec::new());
        client.send(format!("{}\n", file.path().display()));
        assert_eq!(client.line(), (32 << 20).to_string());
        file.as_file().set_len(24 << 20).unwrap();
        assert_eq!(client.0.read_to_end(&mut got).unwrap_err().kind(), ErrorKind::ConnectionReset);
        assert!(body(24 << 20).starts_with(&got));
    }
}

#[test]
fn a_small_file_is_sent_in_part_and_fails_if_it_has_shrunk() {
    let (runtime, file) = (Runtime::new().unwrap(), file_of(b"0123456789\n"));
    let tail = Extent::open(&file).unwrap().slice(7..11).unwrap();
    let server = script(move |on, cx| {
        if let On::Line(_) = on {
            cx.write_from(tail.clone());
        }
    });
    let mut client = Client::connect(runtime.listen("127.0.0.1:0", server).unwrap().address());
    client.send("get\n");
    assert_eq!(client.line(), "789");
    file.as_file().set_len(9).unwrap();
    client.send("get\n");
    assert_eq!(client.0.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
}

#[test]
fn an_extent_gives_the_length_that_it_announced_or_an_error() {
    let file = file_of(b"0123456789");
    let whole = Extent::open(&file).unwrap();
    let middle = whole.slice(2..8).unwrap();
    assert_eq!(read(middle.slice(1..3).unwrap()).unwrap(), b"34");
    assert!(middle.slice(6..6).unwrap().is_empty() && middle.slice(0..7).is_none());

    file.as_file().set_len(20).unwrap();
    assert_eq!(read(whole.clone()).unwrap(), b"0123456789");
    file.as_file().set_len(8).unwrap();
    assert_eq!(read(middle).unwrap(), b"234567");
    assert_eq!(read(whole).unwrap_err().kind(), ErrorKind::UnexpectedEof);
}
