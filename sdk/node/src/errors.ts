/** What can go wrong, grouped by what you can do about it. */

/** A call could not give a proved answer. Go by the class: the messages may change. */
export class WatchdError extends Error {
  override name: string = this.constructor.name;
}

/** This member does not own the key. Ask `owner`, or try again if that is null. */
export class NotOwner extends WatchdError {
  owner: string | null = null;
}

/** Deny for now, or try again later. */
export class TryAgain extends WatchdError {}

/** The copy could not be proved as fresh as the read asked. */
export class Stale extends TryAgain {}

/** This member cannot reach the coordinators. It joins again by itself. */
export class LeaseLapsed extends TryAgain {}

/** The cluster or its source made no headway in time. */
export class Unavailable extends TryAgain {}

/** An argument is wrong. Fix it as the message says. */
export class InvalidRequest extends WatchdError {}

/** Trying again will not help until someone has fixed what the message names. */
export class NeedsFix extends WatchdError {}

/** The token or the certificate authority is missing or wrong, or does not grant this. */
export class Denied extends NeedsFix {}

/** The table is not published, or cannot be watched as it is. */
export class BadTable extends NeedsFix {}

/** A row cannot be decoded. */
export class BadRow extends NeedsFix {}

/** Your look-aside loader threw, or returned the wrong thing. */
export class LoaderFailed extends NeedsFix {}

/** The handle has been closed, or its client has. */
export class Closed extends NeedsFix {}
