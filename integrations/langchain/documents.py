"""A filter for retrieved documents."""

import asyncio
from collections.abc import Sequence
from typing import Any

from langchain_core.callbacks import Callbacks
from langchain_core.documents import BaseDocumentCompressor, Document
from langchain_core.runnables import RunnableConfig, RunnableSerializable
from pydantic import InstanceOf

from guardrail import InputError, LatentGuard
from guardrail.chat.options import Prompt

from .wrapping import aoutcome, audit_metadata, blocked, nothing, outcome


class GuardFilter(RunnableSerializable[Sequence[Document], list[Document]], BaseDocumentCompressor):
    """Drops the documents that break a `context` policy. Each document leaves one audit event.

    Use it as `retriever | GuardFilter(guard)`, or wherever a document compressor goes.
    """

    guard: InstanceOf[LatentGuard]

    def __init__(self, guard: LatentGuard, **fields: Any) -> None:
        super().__init__(**{"guard": guard, **fields})

    def invoke(self, input: Sequence[Document], config: RunnableConfig | None = None, **_: Any) -> list[Document]:
        return self._call_with_config(lambda documents: self.compress_documents(documents, ""), input, config)

    async def ainvoke(
        self, input: Sequence[Document], config: RunnableConfig | None = None, **_: Any
    ) -> list[Document]:
        return await self._acall_with_config(lambda documents: self.acompress_documents(documents, ""), input, config)

    def compress_documents(
        self, documents: Sequence[Document], query: str, callbacks: Callbacks | None = None
    ) -> list[Document]:
        return [document for document in documents if not blocked(outcome(self.guard, (), *_request(document)))]

    async def acompress_documents(
        self, documents: Sequence[Document], query: str, callbacks: Callbacks | None = None
    ) -> list[Document]:
        requests = [_request(document) for document in documents]
        replies = await asyncio.gather(*(aoutcome(self.guard, nothing, *request) for request in requests))
        return [document for document, reply in zip(documents, replies, strict=True) if not blocked(reply)]


def _request(document: Document) -> tuple[Prompt, dict[str, Any]]:
    if not isinstance(document, Document):
        raise InputError(f"expected a list of documents, but it holds a {type(document).__name__}")
    # As a tool's result, the text is judged by `context` policies alone, with their actions and the guard's mode.
    prompt = [{"role": "tool", "content": document.page_content}]
    return prompt, audit_metadata() | ({"document_id": document.id} if document.id else {})
