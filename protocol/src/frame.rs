//! One message on a stream: its length as four big-endian bytes, then that much JSON.

use std::io::{self, Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

/// The largest request that the helper reads.
pub const MAX_REQUEST_BYTES: u32 = 4 << 10;
/// The largest response that a client reads: a list of about 20,000 jobs.
pub const MAX_RESPONSE_BYTES: u32 = 4 << 20;

pub fn send(stream: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    let body = serde_json::to_vec(message)?;
    let length = u32::try_from(body.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes(), body.as_slice()].concat())
}

pub fn receive<T: DeserializeOwned>(stream: &mut impl Read, limit: u32) -> io::Result<T> {
    let mut header = [0; 4];
    read_exact(stream, &mut header)?;
    let length = u32::from_be_bytes(header);
    if length > limit {
        let message = format!("a message of {length} bytes is over the limit of {limit}");
        return Err(io::Error::new(io::ErrorKind::InvalidData, message));
    }
    let mut body = vec![0; length as usize];
    read_exact(stream, &mut body)?;
    Ok(serde_json::from_slice(&body)?)
}

fn read_exact(stream: &mut impl Read, buffer: &mut [u8]) -> io::Result<()> {
    stream.read_exact(buffer).map_err(|error| match error.kind() {
        kind @ io::ErrorKind::UnexpectedEof => io::Error::new(kind, "the connection closed early"),
        _ => error,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::message::Request;

    #[test]
    fn oversized_message_is_rejected_by_its_header() {
        let error =
            receive::<Request>(&mut [0xff_u8; 4].as_slice(), MAX_REQUEST_BYTES).unwrap_err();
        assert!(error.to_string().contains("over the limit of 4096"), "{error}");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn truncated_message_is_rejected(text: String, length: prop::sample::Index) {
            let mut wire = Vec::new();
            send(&mut wire, &text).unwrap();
            prop_assert_eq!(receive::<String>(&mut wire.as_slice(), MAX_RESPONSE_BYTES).unwrap(), text);
            prop_assert!(receive::<String>(&mut &wire[..length.index(wire.len())], MAX_RESPONSE_BYTES).is_err());
        }

        #[test]
        fn invalid_json_is_rejected(body: Vec<u8>) {
            let wire = [&(body.len() as u32).to_be_bytes(), body.as_slice()].concat();
            prop_assert!(receive::<Request>(&mut wire.as_slice(), MAX_REQUEST_BYTES).is_err());
        }
    }
}
