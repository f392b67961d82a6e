"""Who is signed in. The REST API and the assistant both ask `authenticate`."""

import os
from contextlib import suppress
from typing import Annotated

from database import User, new_session
from fastapi import Depends, HTTPException, Request
from itsdangerous import BadSignature, URLSafeTimedSerializer

import ciel

SECONDS_VALID = {"link": 3600, "session": 86_400}


def signer(purpose: str) -> URLSafeTimedSerializer:
    return URLSafeTimedSerializer(os.environ["SECRET_KEY"], salt=purpose)


def token_for(shop: str | None, email: str | None, purpose: str = "session") -> str:
    return signer(purpose).dumps([shop, email])


def with_current_roles(caller: ciel.Caller) -> ciel.Caller | None:
    with new_session() as db:
        user = db.get(User, (caller.tenant_id, caller.user))
    return ciel.Caller(user.shop, user=user.email, roles=user.roles.split()) if user else None


def owner_of(token: str, purpose: str) -> ciel.Caller:
    with suppress(BadSignature):
        shop, email = signer(purpose).loads(token, max_age=SECONDS_VALID[purpose])
        if caller := with_current_roles(ciel.Caller(shop, user=email)):
            return caller
    raise HTTPException(401, "Sign in first.")


def authenticate(request: Request) -> ciel.Caller:
    bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
    return owner_of(bearer or request.cookies.get("session", ""), "session")


SignedIn = Annotated[ciel.Caller, Depends(authenticate)]
