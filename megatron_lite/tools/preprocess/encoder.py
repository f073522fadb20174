"""Tokenizing the texts and conversations of a batch, within one process."""

from functools import cached_property
from typing import Any

import numpy as np

from megatron_lite.data.corpus.flags import CorpusConfig
from megatron_lite.data.corpus.segment import Batch, Fault, Segment
from megatron_lite.data.indexed import token_dtype
from megatron_lite.messages import UserError, first_line
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.base import UnencodableText
from megatron_lite.tokenizer.chat import Chat
from megatron_lite.tokenizer.conversation import read_conversation
from megatron_lite.tools.preprocess.flags import JobConfig
from megatron_lite.tools.preprocess.gigatoken import Gigatoken


class Encoder:
    """Turns the texts of a batch into token ids as a .bin stores them. Each process has one."""

    def __init__(self, tokenizer: Tokenizer, corpus: CorpusConfig, job: JobConfig) -> None:
        self.tokenizer = tokenizer
        self.corpus = corpus
        self.job = job
        self.chat = Chat(tokenizer, corpus.special_tokens_in_text) if corpus.sft else None
        self.dtype = token_dtype(tokenizer.vocab_size, corpus.sft)
        self._no_tokens = np.array([], self.dtype)
        self._document_end = self._no_tokens
        if job.append_eod:
            self._document_end = np.array([tokenizer.eod], self.dtype)
        self._notice = ""

    def encode_batch(self, batch: Batch) -> Batch:
        """Replace each segment's rows by their tokens, in place, up to the first fatal fault."""
        for segment in batch:
            self._encode_segment(segment)
            if segment.fatal_fault:
                break
        return batch

    def _encode_segment(self, segment: Segment) -> None:
        if not self.chat:
            segment.text_bytes = [0] * len(self.corpus.json_keys)
        documents = []  # [row][dataset]
        for place, values in segment.rows:
            try:
                if self.chat:
                    documents.append([self._encode_conversation(self.chat, values, segment)])
                else:
                    documents.append(self._encode_texts(values, segment))
            except UnencodableText as error:
                segment.faults.append(Fault(place, str(error)))
            except UserError as error:
                segment.fatal_fault = Fault(place, str(error))
                return

        segment.rows = []  # so that the texts are not sent back to the main process
        segment.notice = self._notice
        for dataset_documents in zip(*documents, strict=True):
            segment.tokens.append(np.concatenate(dataset_documents))
            segment.lengths.append(np.array([len(ids) for ids in dataset_documents]))

    def _encode_conversation(self, chat: Chat, values: list[Any], segment: Segment) -> np.ndarray:
        """Encode one record, storing each token that has no loss as `~id`, which is negative."""
        chosen, beside = values
        ignored = [key.lower() for key in self.job.ignore_keys]
        conversation = read_conversation(chosen, beside, ignored)
        encoded = chat.encode(conversation)
        segment.answer_tokens += int(encoded.loss_mask.sum())
        segment.spelled_special_tokens += encoded.spelled_special_tokens
        segment.left_out.update(encoded.left_out)
        return np.where(encoded.loss_mask, encoded.ids, ~encoded.ids)

    def _encode_texts(self, texts: list[str], segment: Segment) -> list[np.ndarray]:
        """Encode one record's text for each dataset, and add to the segment's statistics."""
        documents = [self._encode_document(text) for text in texts]
        for dataset, text in enumerate(texts):
            segment.spelled_special_tokens += self.tokenizer.count_special(text)
            segment.text_bytes[dataset] += len(text.encode(errors="surrogatepass"))
        return documents

    def _encode_document(self, text: str) -> np.ndarray:
        """A text's ids, with any end-of-document token. A text of no tokens gets no end either."""
        if not text:
            return self._no_tokens
        ids = None
        if self._gigatoken:
            ids = self._gigatoken.encode(text)
        if ids is None:
            ids = self.tokenizer.encode_array(text, self.corpus.special_tokens_in_text)
        if len(ids) == 0:
            return self._no_tokens
        return np.concatenate([ids, self._document_end], dtype=self.dtype, casting="unsafe")

    @cached_property
    def _gigatoken(self) -> Gigatoken | None:
        """The fast encoder, if asked for and usable. It is built only in a process that encodes."""
        if not self.job.use_gigatoken:
            return None
        try:
            return Gigatoken(self.tokenizer)
        except (ValueError, RuntimeError) as error:
            self._notice = f"--use-gigatoken has no effect with this tokenizer: {first_line(error)}"
            return None
