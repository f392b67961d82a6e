"""Who is signed in. The REST API and the assistant both ask `authenticate`."""

import os
import secrets
from typing import Annotated

from database import User, new_session
from fastapi import Depends, HTTPException, Request
from itsdangerous import BadSignature, URLSafeTimedSerializer

import ciel

signer = URLSafeTimedSerializer(os.environ.get("SECRET_KEY") or secrets.token_hex())


def token_for(shop: str | None, email: str | None) -> str:
    return signer.dumps([shop, email])


def with_current_roles(caller: ciel.Caller) -> ciel.Caller | None:
    with new_session() as db:
        user = db.get(User, (caller.tenant_id, caller.user))
    return ciel.Caller(user.shop, user=user.email, roles=user.roles.split()) if user else None


def authenticate(request: Request) -> ciel.Caller:
    bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
    try:
        shop, email = signer.loads(bearer or request.cookies.get("session", ""), max_age=86_400)
    except BadSignature:
        raise HTTPException(401, "Sign in first.") from None
    if caller := with_current_roles(ciel.Caller(shop, user=email)):
        return caller
    raise HTTPException(401, "This account is closed.")


SignedIn = Annotated[ciel.Caller, Depends(authenticate)]
