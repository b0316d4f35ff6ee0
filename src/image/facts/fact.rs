//! What is known of one path in a layer or an image.

use bytes::Bytes;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    File,
    Directory,
    Link,
    /// A device, pipe or socket.
    Other,
    /// The last three occur only in the facts of a single layer.
    HardLink,
    /// Removes its path from the layers below.
    Whiteout,
    /// Removes all that its directory holds in the layers below.
    Opaque,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fact {
    pub shape: Shape,
    pub mode: u32,
    /// The user's ID and the group's.
    pub owner: (u32, u32),
    /// A file's SHA-256, or a link's target.
    pub detail: String,
    /// A hash of the extended attributes, if there are any.
    pub attributes: String,
    /// Kept only for the small files that making a layer may read.
    pub content: Option<Bytes>,
}

impl Shape {
    /// How stored facts spell it.
    pub(super) fn letter(self) -> &'static str {
        match self {
            Self::File => "f",
            Self::Directory => "d",
            Self::Link => "l",
            Self::Other => "o",
            Self::HardLink => "h",
            Self::Whiteout => "w",
            Self::Opaque => "q",
        }
    }

    pub(super) fn from_letter(letter: &str) -> Option<Self> {
        match letter {
            "f" => Some(Self::File),
            "d" => Some(Self::Directory),
            "l" => Some(Self::Link),
            "o" => Some(Self::Other),
            "h" => Some(Self::HardLink),
            "w" => Some(Self::Whiteout),
            "q" => Some(Self::Opaque),
            _ => None,
        }
    }
}

impl Fact {
    pub fn new(shape: Shape, mode: u32) -> Self {
        Self {
            shape,
            mode,
            owner: (0, 0),
            detail: String::new(),
            attributes: String::new(),
            content: None,
        }
    }

    pub(super) fn is_removal(&self) -> bool {
        matches!(self.shape, Shape::Whiteout | Shape::Opaque)
    }
}
