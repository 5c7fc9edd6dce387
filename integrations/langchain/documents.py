"""A filter for retrieved documents."""

import asyncio
from collections.abc import Sequence
from typing import Any

from langchain_core.callbacks import Callbacks
from langchain_core.documents import BaseDocumentCompressor, Document
from langchain_core.runnables import RunnableConfig, RunnableSerializable
from pydantic import InstanceOf

from guardrail import InputError, LatentGuard

from .wrapping import ContextText, audit_metadata, blocked


class GuardFilter(RunnableSerializable[Sequence[Document], list[Document]], BaseDocumentCompressor):
    """Drops or masks the documents that break a `context` policy. Each document leaves one audit event.

    Use it as `retriever | GuardFilter(guard)`, or wherever a document compressor goes.
    """

    guard: InstanceOf[LatentGuard]

    def __init__(self, guard: LatentGuard, **fields: Any) -> None:
        super().__init__(**{"guard": guard, **fields})
        if not guard.reads("context"):
            raise InputError("this guard would pass every document; give it a policy with 'applies_to: context'")

    def invoke(self, input: Sequence[Document], config: RunnableConfig | None = None, **_: Any) -> list[Document]:
        return self._call_with_config(lambda documents: self.compress_documents(documents, ""), input, config)

    async def ainvoke(
        self, input: Sequence[Document], config: RunnableConfig | None = None, **_: Any
    ) -> list[Document]:
        return await self._acall_with_config(lambda documents: self.acompress_documents(documents, ""), input, config)

    def compress_documents(
        self, documents: Sequence[Document], query: str, callbacks: Callbacks | None = None
    ) -> list[Document]:
        return _passed(documents, [_context(own).screen(self.guard, _metadata(own)) for own in documents])

    async def acompress_documents(
        self, documents: Sequence[Document], query: str, callbacks: Callbacks | None = None
    ) -> list[Document]:
        contexts = [_context(document) for document in documents]
        screens = (
            own.ascreen(self.guard, _metadata(document)) for own, document in zip(contexts, documents, strict=True)
        )
        return _passed(documents, await asyncio.gather(*screens))


def _context(document: Document) -> ContextText:
    if not isinstance(document, Document):
        raise InputError(f"expected a list of documents, but it holds a {type(document).__name__}")
    return ContextText(document.page_content)


def _metadata(document: Document) -> dict[str, Any]:
    return audit_metadata() | ({"document_id": document.id} if document.id else {})


def _passed(documents: Sequence[Document], contexts: Sequence[ContextText]) -> list[Document]:
    return [
        document if own.replacement is None else document.model_copy(update={"page_content": own.replacement})
        for document, own in zip(documents, contexts, strict=True)
        if not blocked(own.reply)
    ]
