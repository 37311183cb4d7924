//! Passes messages, with open files attached, between two processes.
//!
//! Each file travels with one byte of its own. The message follows, as another byte, a length and JSON.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};

use rustix::cmsg_space;
use rustix::io::{FdFlags, fcntl_setfd, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    recvmsg, sendmsg,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

const FILE: u8 = b'f';
const MESSAGE: u8 = b'm';

pub struct Channel(UnixStream);

impl Channel {
    /// Starts `command` with the other end of a new channel as its standard input.
    pub fn to_child(mut command: Command) -> io::Result<(Self, Child)> {
        let (ours, theirs) = UnixStream::pair()?;
        Ok((Self(ours), command.stdin(OwnedFd::from(theirs)).spawn()?))
    }

    /// Takes the channel from standard input. No child inherits it, so its other end closes when this process dies.
    pub fn to_parent() -> io::Result<Self> {
        let channel = Self(io::stdin().as_fd().try_clone_to_owned()?.into());
        rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
        Ok(channel)
    }

    pub fn send<'a>(
        &self,
        message: &impl Serialize,
        files: impl IntoIterator<Item = BorrowedFd<'a>>,
    ) -> io::Result<()> {
        for file in files {
            let files = [file];
            let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(1))];
            let mut attached = SendAncillaryBuffer::new(&mut space);
            attached.push(SendAncillaryMessage::ScmRights(&files));
            retry_on_intr(|| sendmsg(&self.0, &[IoSlice::new(&[FILE])], &mut attached, SendFlags::empty()))?;
        }
        let json = serde_json::to_vec(message)?;
        (&self.0).write_all(&[&[MESSAGE], json.len().to_ne_bytes().as_slice(), &json].concat())
    }

    /// Waits for a whole message. Fails once the other end has closed, or if a file could not be received.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        let mut files = Vec::new();
        while let Some(file) = self.receive_file()? {
            files.push(file);
        }
        let mut len = [0; size_of::<usize>()];
        (&self.0).read_exact(&mut len)?;
        let mut json = Vec::new();
        (&self.0).take(usize::from_ne_bytes(len) as u64).read_to_end(&mut json)?;
        Ok((serde_json::from_slice(&json)?, files))
    }

    /// Returns `None` once the message itself comes.
    fn receive_file(&self) -> io::Result<Option<OwnedFd>> {
        let mut tag = [0];
        let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(1))];
        let mut attached = RecvAncillaryBuffer::new(&mut space);
        retry_on_intr(|| recvmsg(&self.0, &mut [IoSliceMut::new(&mut tag)], &mut attached, RecvFlags::empty()))?;
        let file = attached.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        match (tag, file) {
            ([MESSAGE], _) => Ok(None),
            ([FILE], Some(file)) => Ok(fcntl_setfd(&file, FdFlags::CLOEXEC).map(|()| Some(file))?),
            _ => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
