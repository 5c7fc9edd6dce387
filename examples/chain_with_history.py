"""A LangChain chain that remembers the conversation: python chain_with_history.py [MODEL [POLICY ...]]"""

import sys

from langchain_core.messages import BaseMessage, HumanMessage
from langchain_core.prompts import ChatPromptTemplate

from guardrail import LatentGuard
from guardrail.integrations.langchain import ChatLatentGuard

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"
prompt = ChatPromptTemplate([("system", "Answer briefly."), ("placeholder", "{history}"), ("human", "{question}")])

with LatentGuard.from_pretrained(model, policies=sys.argv[2:] or ["toxicity"]) as guard:
    chain = prompt | ChatLatentGuard(guard=guard, max_tokens=32, temperature=0)
    history: list[BaseMessage] = []
    for question in ["My name is Ada. Name a river.", "What is my name?"]:
        answer = chain.invoke({"history": history, "question": question}, {"metadata": {"conversation": "demo"}})
        verdict = answer.response_metadata["latentguard"]
        print(f"> {question}\n[{verdict['action']}] {answer.text}")
        if not verdict["blocked"]:
            history += [HumanMessage(question), answer]
