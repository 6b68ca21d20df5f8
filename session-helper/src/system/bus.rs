//! One D-Bus connection that all threads share, with a timeout for each call.

use std::sync::Arc;
use std::time::Duration;

use nrao_protocol::deadline::Deadline;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use zbus::{Connection, Message, OwnedVariant, Type, block_on, connection};

use super::timeout::TimedCall;
use super::{Result, SystemError};

const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_BLOCKED_CALLS: usize = 64;

#[derive(Clone, Copy)]
pub struct Object<'a> {
    pub service: &'static str,
    pub path: &'a str,
    pub interface: &'static str,
}

/// Between calls, a thread that zbus starts reads from the connection.
pub struct Bus {
    /// `None` is the system bus.
    address: Option<String>,
    timeout: Duration,
    connection: Mutex<Option<Connection>>,
    /// zbus's `method_timeout` covers neither the connect, the handshake nor the send.
    timed_call: TimedCall,
}

impl From<zbus::Error> for SystemError {
    fn from(error: zbus::Error) -> Self {
        Self::Bus(error.to_string())
    }
}

impl Default for Bus {
    fn default() -> Self {
        let timed_call = TimedCall::new("dbus-call", MAX_BLOCKED_CALLS);
        Self { address: None, timeout: CALL_TIMEOUT, connection: Mutex::default(), timed_call }
    }
}

impl Bus {
    /// `arguments` is a tuple.
    pub fn call<A>(&self, object: Object, method: &'static str, arguments: A) -> Result<Message>
    where
        A: Serialize + Type + Send + Sync + 'static,
    {
        let (deadline, arguments) = (Deadline::after(self.timeout), Arc::new(arguments));
        let Object { service, interface, .. } = object;
        let mut existing = self.connection.lock().clone();
        loop {
            let is_reused = existing.is_some();
            let connection = existing.take().map_or_else(|| self.connect(deadline), Ok)?;
            let (path, arguments) = (object.path.to_owned(), Arc::clone(&arguments));
            let result = self.timed_call.run(deadline.remaining(), move || {
                let (service, interface) = (Some(service), Some(interface));
                block_on(connection.call_method(service, path, interface, method, &*arguments))
            });
            if !matches!(result, Ok(Ok(_) | Err(zbus::Error::MethodError(..)))) {
                *self.connection.lock() = None;
                // A transport error on an old connection: the bus may have been restarted.
                if is_reused && result.is_ok() {
                    continue;
                }
            }
            return Ok(result??);
        }
    }

    pub fn query<A, R>(&self, object: Object, method: &'static str, arguments: A) -> Result<R>
    where
        A: Serialize + Type + Send + Sync + 'static,
        R: DeserializeOwned + Type,
    {
        Ok(self.call(object, method, arguments)?.body().deserialize()?)
    }

    pub fn read_string_property(&self, object: Object, name: &'static str) -> Result<String> {
        let properties = Object { interface: "org.freedesktop.DBus.Properties", ..object };
        let value: OwnedVariant = self.query(properties, "Get", (object.interface, name))?;
        Ok(value.try_into()?)
    }

    fn connect(&self, deadline: Deadline) -> Result<Connection> {
        let (address, timeout) = (self.address.clone(), self.timeout);
        let connection = self.timed_call.run(deadline.remaining(), move || {
            let builder = address.as_deref().map(connection::Builder::address);
            // This timeout only ends the threads of calls that have timed out already.
            let builder = builder.unwrap_or_else(connection::Builder::system);
            block_on(builder.method_timeout(2 * timeout).build())
        })??;
        *self.connection.lock() = Some(connection.clone());
        Ok(connection)
    }
}

#[cfg(test)]
mod tests {
    use std::io::{self, BufRead, BufReader, Read, Write};
    use std::os::unix::net::{UnixListener, UnixStream};
    use std::thread;

    use super::*;

    fn create_bus(timeout: Duration) -> (Bus, UnixListener, tempfile::TempDir) {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("bus");
        let address = Some(format!("unix:path={}", path.display()));
        (Bus { address, timeout, ..Bus::default() }, UnixListener::bind(path).unwrap(), directory)
    }

    fn query(bus: &Bus) -> Result<String> {
        bus.query(Object { service: "a.b", path: "/", interface: "a.b" }, "Get", ())
    }

    /// Completes the handshake, and replies `":1.1"` to `Hello` and `call_count` more calls.
    fn serve(listener: &UnixListener, call_count: usize) -> io::Result<UnixStream> {
        let mut stream = listener.accept()?.0;
        let mut reader = BufReader::new(stream.try_clone()?);
        for line in reader.by_ref().lines() {
            match line?.as_str() {
                "BEGIN" => break,
                "NEGOTIATE_UNIX_FD" => write!(stream, "AGREE_UNIX_FD\r\n")?,
                _ => write!(stream, "OK {:032}\r\n", 1)?,
            }
        }
        for _ in 0..=call_count {
            let mut header = [[0; 4]; 4];
            reader.read_exact(header.as_flattened_mut())?;
            let [_, body_size, _, fields_size] = header.map(|n| u32::from_le_bytes(n) as usize);
            reader.read_exact(&mut vec![0; fields_size.next_multiple_of(8) + body_size])?;
            let start = b"l\x02\0\x01\x09\0\0\0\x01\0\0\0\x0f\0\0\0\x05\x01u\0".as_slice();
            stream.write_all(
                &[start, &header[2], b"\x08\x01g\0\x01s\0\0\x04\0\0\0:1.1\0"].concat(),
            )?;
        }
        Ok(stream)
    }

    #[test]
    fn handshake_without_response_times_out() {
        let (bus, listener, _directory) = create_bus(Duration::from_millis(50));
        let server = thread::spawn(move || listener.accept().unwrap());
        assert!(matches!(query(&bus), Err(SystemError::Timeout { .. })));
        server.join().unwrap();
    }

    #[test]
    fn connection_is_reused_and_survives_a_restart_of_the_bus() {
        let (bus, listener, _directory) = create_bus(CALL_TIMEOUT);
        let server = thread::spawn(move || [3, 2].map(|n| drop(serve(&listener, n).unwrap())));
        for _ in 0..5 {
            assert_eq!(query(&bus).unwrap(), ":1.1");
        }
        server.join().unwrap();
    }

    #[test]
    fn connection_is_replaced_after_a_timeout() {
        let (mut bus, listener, _directory) = create_bus(CALL_TIMEOUT);
        let server = thread::spawn(move || [1, 1].map(|n| serve(&listener, n).unwrap()));
        query(&bus).unwrap();
        bus.timeout = Duration::from_millis(50);
        assert!(matches!(query(&bus), Err(SystemError::Timeout { .. })));
        bus.timeout = CALL_TIMEOUT;
        query(&bus).unwrap();
        server.join().unwrap();
    }
}
